"""Ratings as tensors, wherever they came from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recommender.bags import Bags

LIKED = 4.0  # a rating of this many stars or more counts as a like


class DataError(Exception):
    """Data that the example cannot use. The message is meant for the person who supplied it."""


@dataclass(frozen=True)
class Ratings:
    """One entry per rating. Users, movies and genres are numbered from 0."""

    users: Tensor
    movies: Tensor
    stars: Tensor
    seconds: Tensor  # since 1970
    movie_genres: Bags  # one bag per movie

    def to(self, device: torch.device) -> "Ratings":
        return Ratings(**{name: values.to(device) for name, values in vars(self).items()})

    def __len__(self) -> int:
        return len(self.stars)

    def __str__(self) -> str:
        users, movies = len(self.users.unique()), len(self.movies.unique())
        return f"{len(self):,} ratings of {movies:,} movies by {users:,} users"
