"""The next-item example: its samples, and a run from end to end."""

import re
import sys

import pytest
import torch

import next_item
from recommender.bags import Bags
from recommender.data import DataError, Ratings


def ratings_of(users, movies, seconds):
    users, movies, seconds = map(torch.as_tensor, (users, movies, seconds))
    return Ratings(users, movies, torch.ones(len(users)), seconds, Bags.from_lists([[0]]))


def test_a_sample_has_only_its_users_earlier_movies():
    ratings = ratings_of([1, 0, 0, 0, 1, 2], [4, 7, 5, 6, 8, 9], [1, 3, 1, 2, 2, 0])
    training, test = next_item.make_samples(ratings)
    assert training[:, -3:].tolist() == [[0, 6, 7]]
    assert test[:, -4:].tolist() == [[0, 6, 7, 8], [0, 0, 5, 9]]
    with pytest.raises(DataError, match="no user has three ratings"):
        next_item.make_samples(ratings_of([0, 0], [1, 2], [1, 2]))


def test_both_models_learn_an_order_that_popularity_cannot(monkeypatch, capsys):
    users, times = torch.arange(100).repeat_interleave(30), torch.arange(30).repeat(100)
    ratings = ratings_of(users, (users + times) % 100, times)
    monkeypatch.setattr(next_item, "synthetic_ratings", lambda: ratings)
    monkeypatch.setattr(sys, "argv", ["next_item.py"])
    next_item.main()
    popular, ours, plain = map(float, re.findall(r": (\d\.\d+)", capsys.readouterr().out))
    assert popular == 0.1
    assert ours == plain > 0.9
