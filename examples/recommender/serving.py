"""Serves the trained model in each precision, and compares size and quality."""

import copy
import tempfile
from pathlib import Path

from torch import Tensor

from recommender.features import FEATURE_TABLES, VIEWER_FEATURES, Features
from recommender.model import DIM, Recommender
from recommender.training import area_under_curve, predict
from torch_tbe import serving

PRECISIONS = ["fp32", "fp16", "int8", "int4", "int2"]
RECOMMENDATIONS = 10
VIEWERS = 1000


def compare_precisions(
    model: Recommender, features: Features, samples: Tensor, liked: Tensor
) -> None:
    """The last column is the share of FP32's recommendations that a precision finds too."""
    print(f"{'Served as':<10}{'Bytes':>11}{'AUC':>8}{f'Top {RECOMMENDATIONS}':>8}")
    exact = None
    with tempfile.TemporaryDirectory() as folder:
        for precision in PRECISIONS:
            path = Path(folder, f"{precision}.tbe")
            model.embeddings.for_inference(precision).save(path)
            tables = serving.load(path, samples.device)  # as a server would, in another process

            server = copy.deepcopy(model, {id(model.embeddings): tables})  # the same tower
            auc = area_under_curve(predict(server, features, samples), liked)
            best = recommend(tables, features, samples[:VIEWERS])
            exact = best if exact is None else exact
            overlap = (best[:, :, None] == exact[:, None, :]).any(2).float().mean()
            print(f"{precision:<10}{path.stat().st_size:>11,}{auc:>8.4f}{overlap:>8.2f}")


def recommend(tables: serving.ServedTables, features: Features, samples: Tensor) -> Tensor:
    """For the viewer of each sample, the movies whose rows suit that viewer best."""
    pooled = tables(*features.batch(samples)).view(len(samples), len(FEATURE_TABLES), DIM)
    viewers = pooled[:, :VIEWER_FEATURES].sum(dim=1)
    movies = list(features.table_rows).index("movies")
    return tables.topk(movies, viewers, RECOMMENDATIONS).ids
