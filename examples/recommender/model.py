"""Embeddings for every feature in one lookup, under a small dense tower."""

from types import ModuleType

import torch
from torch import Tensor, nn

from recommender.features import FEATURE_TABLES, VIEWER_FEATURES

DIM = 32
TOWER_WIDTH = 64


class Recommender(nn.Module):
    """Scores how much a viewer will like a movie.

    `tbe` is the Python module that provides the embeddings: `torch_tbe`, or FBGEMM's
    `split_table_batched_embeddings_ops_training`. The code is the same for both.
    """

    def __init__(self, tbe: ModuleType, table_rows: dict[str, int], device: torch.device) -> None:
        super().__init__()
        place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        if device.type == "cuda":
            place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        self.embeddings = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            embedding_specs=[(rows, DIM, *place) for rows in table_rows.values()],
            device=device,
            feature_table_map=[list(table_rows).index(table) for table in FEATURE_TABLES.values()],
            pooling_mode=tbe.PoolingMode.MEAN,
            optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.05,
            eps=1.0,  # damps the first steps of rare rows, which would only learn noise
        )
        self.embeddings.init_embedding_weights_uniform(-0.05, 0.05)
        self.tower = nn.Sequential(
            nn.Linear(len(FEATURE_TABLES) * DIM, TOWER_WIDTH),
            nn.ReLU(),
            nn.Linear(TOWER_WIDTH, 1),
        ).to(device)

    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        pooled = self.embeddings(indices, offsets)
        features = pooled.view(len(pooled), len(FEATURE_TABLES), DIM)
        viewer, movie = features[:, :VIEWER_FEATURES], features[:, VIEWER_FEATURES:]
        affinity = torch.linalg.vecdot(viewer.sum(dim=1), movie.sum(dim=1))
        score: Tensor = affinity + self.tower(pooled).squeeze(1)
        return score
