"""Predicts each user's next movie from the ones before, with an output layer tied to the table.

The same model is trained twice from the same first weights: with ``EmbeddingTables``, and with
``nn.Embedding``. With no folder it makes up synthetic ratings. The real ones are collected and
published by GroupLens (https://grouplens.org/datasets/movielens/): F. Maxwell Harper and Joseph A.
Konstan, "The MovieLens Datasets: History and Context", ACM TiiS 5(4), 2015.
"""

import argparse
import copy
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import torch_tbe
from recommender.data import DataError, Ratings
from recommender.reader import read_movielens
from recommender.synthetic import synthetic_ratings

PADDING = 0  # so movies count from 1
DIM = 64
HISTORY = 16
BATCH = 256
TOP = 10
LEARNING_RATE = 0.003


def make_samples(ratings: Ratings) -> tuple[Tensor, Tensor]:
    """For training and for the test, rows of a user's latest movies and then the next one.

    The test has each user's last movie, and training all the others but the first.
    """
    order = ratings.seconds.argsort(stable=True)
    order = order[ratings.users[order].argsort(stable=True)]
    users, movies = ratings.users[order], ratings.movies[order] + 1
    places = torch.arange(len(users))[:, None] + torch.arange(-HISTORY, 1)
    is_own = (places >= 0) & (users[places.clamp(min=0)] == users[:, None])
    samples = movies[places.clamp(min=0)].where(is_own, PADDING)
    has_history, is_last = is_own[:, -2], users.diff(append=users[-1:] + 1) > 0
    if not (has_history & ~is_last).any():
        raise DataError("no user has three ratings, the least that training and a test need")
    return samples[has_history & ~is_last], samples[has_history & is_last]


class NextMovie(nn.Module):
    def __init__(self, movies: int) -> None:
        super().__init__()
        self.movies: nn.Module = nn.Embedding(movies + 1, DIM, padding_idx=PADDING)
        nn.init.normal_(self.get_parameter("movies.weight")[1:], std=0.05)
        self.recurrent = nn.GRU(DIM, DIM, batch_first=True)

    def forward(self, history: Tensor) -> Tensor:
        """A score for each movie."""
        if isinstance(self.movies, torch_tbe.EmbeddingTables):
            rows, table = self.movies.lookup("movie", history), self.movies.weight("movie")
        else:
            rows, table = self.movies(history), self.movies.weight
        return self.recurrent(rows)[0][:, -1] @ table[1:].T


def make_models(movies: int) -> dict[str, tuple[NextMovie, Optimizer]]:
    plain = NextMovie(movies)
    ours = copy.deepcopy(plain)
    ours.movies = torch_tbe.EmbeddingTables.from_modules(
        {"movie": plain.movies}, optimizer=torch_tbe.OptimType.ADAM, learning_rate=LEARNING_RATE
    )
    dense = torch.optim.Adam(ours.parameters(), LEARNING_RATE)
    return {
        "EmbeddingTables": (ours, torch_tbe.optimizer(ours, dense)),
        "nn.Embedding": (plain, torch.optim.Adam(plain.parameters(), LEARNING_RATE)),
    }


def train_step(model: NextMovie, optimizer: Optimizer, samples: Tensor) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(samples[:, :-1]), samples[:, -1] - 1).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def hit_rate(scores: Tensor, samples: Tensor) -> float:
    """How often the next movie is among the best TOP of all."""
    best = scores.topk(min(TOP, scores.shape[-1])).indices + 1
    return (best == samples[:, -1:]).any(1).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, help="holds ratings.csv and movies.csv")
    parser.add_argument("--epochs", type=int, default=4, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    torch.manual_seed(0)
    try:
        ratings = read_movielens(arguments.folder) if arguments.folder else synthetic_ratings()
        training, test = make_samples(ratings)
    except DataError as error:
        sys.exit(f"error: {error}")
    print(f"Data: {arguments.folder or 'synthetic'}, {ratings}")

    movies = int(ratings.movies.max()) + 1
    models = make_models(movies)
    seconds = dict.fromkeys(models, 0.0)
    for _ in range(arguments.epochs):
        for samples in training[torch.randperm(len(training))].split(BATCH):
            for name, (model, optimizer) in models.items():  # in turns, for a fair time
                start = time.perf_counter()
                train_step(model, optimizer, samples)
                seconds[name] += time.perf_counter() - start

    popularity = (training[:, -1] - 1).bincount(minlength=movies).float()
    print(f"Hit rate at {TOP}, of each user's last movie:")
    print(f"  most popular movies: {hit_rate(popularity, test):.4f}")
    for name, (model, _) in models.items():
        with torch.no_grad():
            hits = sum(hit_rate(model(s[:, :-1]), s) * len(s) for s in test.split(BATCH))
        speed = arguments.epochs * len(training) / seconds[name]
        print(f"  {name}: {hits / len(test):.4f}, trained at {speed:,.0f} samples per second")


if __name__ == "__main__":
    main()
