"""The split, the training loop and the measure of quality."""

import time

import torch
from torch import Tensor
from torch.nn import functional

from recommender.data import LIKED, DataError, Ratings
from recommender.features import Features
from recommender.model import Recommender

HELD_OUT_SHARE = 0.2
BATCH_SIZE = 1024
EPOCHS = 4
LIKE_BOUNDARY = LIKED - 0.25  # ratings come in half stars


def hold_out(ratings: Ratings) -> tuple[Tensor, Tensor]:
    """The numbers of the ratings to train on, and of those to score on, drawn at random."""
    shuffled = torch.randperm(len(ratings)).to(ratings.stars.device)
    held_out_count = int(len(ratings) * HELD_OUT_SHARE)
    return shuffled[held_out_count:], shuffled[:held_out_count]


def train(
    model: Recommender,
    features: Features,
    samples: Tensor,
    stars: Tensor,
    epochs: int = EPOCHS,
    show_progress: bool = True,
) -> float:
    """Fits the model to the `stars` of `samples`. Returns the samples trained per second."""
    # Soft targets tell 5 stars from 4, and 1 from 3, which like or dislike alone would not.
    targets = torch.sigmoid(2 * (stars - LIKE_BOUNDARY))
    tower_optimizer = torch.optim.Adam(model.tower.parameters(), lr=1e-3)
    total = epochs * len(samples)

    model.train()
    started = time.perf_counter()
    for epoch in range(epochs):
        if show_progress:
            print(f"Epoch {epoch + 1} of {epochs}", flush=True)
        for chosen in torch.randperm(len(samples)).to(samples.device).split(BATCH_SIZE):
            scores = model(*features.batch(samples[chosen]))
            loss = functional.binary_cross_entropy_with_logits(
                scores, targets[chosen], reduction="sum"
            )
            tower_optimizer.zero_grad()
            loss.backward()  # the embeddings are updated here
            tower_optimizer.step()
    float(loss.detach())  # a GPU may still be at work
    return total / (time.perf_counter() - started)


@torch.no_grad()
def predict(model: Recommender, features: Features, samples: Tensor) -> Tensor:
    model.eval()
    return torch.cat([model(*features.batch(chosen)) for chosen in samples.split(BATCH_SIZE)])


def area_under_curve(scores: Tensor, liked: Tensor) -> float:
    """The chance that a like scores above a dislike; a tie counts half."""
    likes, dislikes = scores[liked], scores[~liked].sort().values
    if not len(likes) or not len(dislikes):
        raise DataError("too few ratings: those held out must include both likes and dislikes")
    below = torch.searchsorted(dislikes, likes)
    not_above = torch.searchsorted(dislikes, likes, right=True)
    return int((below + not_above).sum()) / (2 * len(likes) * len(dislikes))
