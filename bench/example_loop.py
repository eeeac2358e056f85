"""Times the example's whole training loop with our module and with FBGEMM's, in turns."""

import argparse
import statistics
from pathlib import Path

import torch

import torch_tbe
from recommender.features import Features
from recommender.model import Recommender
from recommender.reader import read_movielens
from recommender.synthetic import synthetic_ratings
from recommender.training import hold_out, train
from tbe_bench import devices
from tbe_bench.engines import fbgemm_library

EPOCHS = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="MovieLens; default: synthetic data")
    devices.add_flag(parser)
    arguments = parser.parse_args()
    folder, device = arguments.folder, arguments.device
    torch.manual_seed(0)
    ratings = (read_movielens(folder) if folder else synthetic_ratings()).to(device)
    samples, _ = hold_out(ratings)
    features = Features(ratings, samples)
    models = [
        Recommender(each, features.table_rows, device) for each in (torch_tbe, fbgemm_library())
    ]
    speeds = [
        [train(model, features, samples, ratings.stars[samples], 1, False) for model in models]
        for _ in range(EPOCHS)
    ]
    ours, theirs = map(statistics.median, zip(*speeds, strict=True))
    print(f"Samples per second: torch-tbe {ours:,.0f}, FBGEMM {theirs:,.0f}, {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
