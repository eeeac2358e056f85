"""Turns ratings into the bags of ids that the model looks up. It never reads their stars."""

import torch
from torch import Tensor

from recommender.bags import Bags
from recommender.data import Ratings

HISTORY_LENGTH = 20
SECONDS_PER_DAY = 24 * 60 * 60

# Each feature and its table. The first three describe the viewer, the others the movie.
FEATURE_TABLES = {
    "user": "users",
    "visit": "visits",
    "history": "movies",
    "movie": "movies",
    "genres": "genres",
    "popularity": "popularities",
}
VIEWER_FEATURES = 3


class Features:
    """The bags of every rating. Histories and counts draw on the `training` ratings alone."""

    def __init__(self, ratings: Ratings, training: Tensor) -> None:
        is_training = torch.zeros_like(ratings.users, dtype=torch.bool)
        is_training[training] = True
        bags = {
            "user": Bags.of_one(ratings.users),
            "visit": Bags.of_one(visits(ratings)),
            "history": watch_histories(ratings, is_training),
            "movie": Bags.of_one(ratings.movies),
            "genres": ratings.movie_genres[ratings.movies],
            "popularity": Bags.of_one(popularities(ratings, is_training)),
        }
        self.table_rows = dict.fromkeys(FEATURE_TABLES.values(), 1)
        for feature, table in FEATURE_TABLES.items():
            if len(ids := bags[feature].ids):
                self.table_rows[table] = max(self.table_rows[table], int(ids.max()) + 1)
        self._bags = Bags.concatenate([bags[feature] for feature in FEATURE_TABLES])
        features = torch.arange(len(FEATURE_TABLES), device=training.device)
        self._first_bags = features[:, None] * len(ratings)

    def batch(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Feature-major `indices` and `offsets` for the ratings numbered `samples`."""
        return self._bags[(self._first_bags + samples).flatten()].packed()


def visits(ratings: Ratings) -> Tensor:
    """A number for each pair of user and day: people rate more kindly on some days."""
    _, days = (ratings.seconds // SECONDS_PER_DAY).unique(return_inverse=True)
    numbers: Tensor = (ratings.users * len(ratings) + days).unique(return_inverse=True)[1]
    return numbers


def popularities(ratings: Ratings, is_training: Tensor) -> Tensor:
    """How many others rated the movie, on a log scale: all that is known of a rare one."""
    counts = torch.bincount(ratings.movies, weights=is_training.float())
    others = counts[ratings.movies] - is_training.float()
    return torch.log2(others + 1).long()


def watch_histories(ratings: Ratings, is_training: Tensor) -> Bags:
    """For each rating, the movies that its user rated just before it."""
    by_time = ratings.seconds.argsort(stable=True)
    timeline = by_time[ratings.users[by_time].argsort(stable=True)]
    known = is_training[timeline]
    watched = timeline[known]

    # A history is a window on `watched`, which ends where the rating itself would stand.
    ends = torch.empty_like(timeline)
    ends[timeline] = known.cumsum(0) - known.long()
    user_starts = torch.searchsorted(ratings.users[watched], ratings.users)
    starts = torch.maximum(ends - HISTORY_LENGTH, user_starts)
    return Bags(ratings.movies[watched], starts, ends - starts)
