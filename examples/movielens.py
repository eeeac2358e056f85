"""Trains a recommender on MovieLens ratings, scores it on others, and serves it.

With no folder it makes up synthetic ratings. The real ones are collected and published by
GroupLens (https://grouplens.org/datasets/movielens/): F. Maxwell Harper and Joseph A. Konstan,
"The MovieLens Datasets: History and Context", ACM TiiS 5(4), 2015.
"""

import argparse
import sys
from pathlib import Path

import torch

import torch_tbe
from recommender.data import LIKED, DataError, Ratings
from recommender.features import Features
from recommender.model import Recommender
from recommender.reader import read_movielens
from recommender.serving import compare_precisions
from recommender.synthetic import synthetic_ratings
from recommender.training import EPOCHS, area_under_curve, hold_out, predict, train


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, help="holds ratings.csv and movies.csv")
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="default: %(default)s",
    )
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    return arguments


def train_and_score(ratings: Ratings, epochs: int) -> None:
    training, held_out = hold_out(ratings)
    features = Features(ratings, training)
    model = Recommender(torch_tbe, features.table_rows, ratings.stars.device)

    samples_per_second = train(model, features, training, ratings.stars[training], epochs)

    liked = ratings.stars[held_out] >= LIKED
    auc = area_under_curve(predict(model, features, held_out), liked)
    print(f"Held-out AUC (rating >= {LIKED:g}): {auc:.4f} on {len(held_out):,} ratings")
    print(f"Training speed: {samples_per_second:,.0f} samples per second")
    compare_precisions(model, features, held_out, liked)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    build = torch_tbe.build_info()
    return f"{build['backend']} ({build['cpu_isa']}), {torch.get_num_threads()} threads"


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(arguments.seed)
    device = torch.device(arguments.device)
    print(f"Back end: {describe(device)}")
    try:
        ratings = read_movielens(arguments.folder) if arguments.folder else synthetic_ratings()
        print(f"Data: {arguments.folder or 'synthetic'}, {ratings}")
        train_and_score(ratings.to(device), arguments.epochs)
    except DataError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
