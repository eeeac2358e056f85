"""A workload's tables under TorchRec's ``DistributedModelParallel``."""

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from .workloads import Batch, Workload

META = torch.device("meta")
FUSED_PARAMS = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01, "eps": 0.1}


def make_model(
    workload: Workload, pooled: bool, sharding: str, device: torch.device
) -> DistributedModelParallel:
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    tables = [
        config(rows, dim, name=f"t{table}", feature_names=[f"f{table}"])
        for table, (rows, dim) in enumerate(workload.tables)
    ]
    if pooled:
        collection = torchrec.EmbeddingBagCollection(tables, device=META)
        sharder = EmbeddingBagCollectionSharder(fused_params=FUSED_PARAMS)
    else:
        collection = torchrec.EmbeddingCollection(tables, device=META)
        sharder = EmbeddingCollectionSharder(fused_params=FUSED_PARAMS)
    ranks = dist.get_world_size()
    places = {
        table.name: sharding_plan.row_wise(compute_kernel="fused")
        if sharding == "row-wise"
        else sharding_plan.table_wise(number % ranks, compute_kernel="fused")
        for number, table in enumerate(tables)
    }
    plan = sharding_plan.construct_module_sharding_plan(
        collection, places, sharder, local_size=ranks, world_size=ranks, device_type=device.type
    )
    torch.manual_seed(dist.get_rank())
    return DistributedModelParallel(
        collection, device=device, plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def as_features(batch: Batch) -> torchrec.KeyedJaggedTensor:
    keys = [f"f{table}" for table in range(len(batch.table_ids))]
    return torchrec.KeyedJaggedTensor(keys, batch.indices, lengths=batch.offsets.diff()).sync()
