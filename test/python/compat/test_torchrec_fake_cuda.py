"""TorchRec builds tables in host memory for a GPU, on fake tensors."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_tbe.torchrec
from torch_tbe import EmbeddingLocation, OptimType

CUDA = torch.device("cuda", 0)


@pytest.fixture
def installed():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch_tbe.torchrec.install()
    yield
    torch_tbe.torchrec.uninstall()
    dist.destroy_process_group()


def config_of_one_table(kernel_name):
    # These imports are slow, so not while tests are collected.
    from torchrec import DataType, PoolingType
    from torchrec.distributed import embedding_types, types

    kernel = embedding_types.EmbeddingComputeKernel(kernel_name)
    shard = types.ShardMetadata([0, 0], [100, 8], f"rank:0/{CUDA}")
    table = embedding_types.ShardedEmbeddingTable(
        num_embeddings=100,
        embedding_dim=8,
        name="item",
        feature_names=["item"],
        embedding_names=["item"],
        compute_kernel=kernel,
        local_rows=100,
        local_cols=8,
        local_metadata=shard,
        global_metadata=types.ShardedTensorMetadata([shard], torch.Size([100, 8])),
    )
    return embedding_types.GroupedEmbeddingConfig(
        DataType.FP32,
        PoolingType.SUM,
        is_weighted=False,
        has_feature_processor=False,
        compute_kernel=kernel,
        embedding_tables=[table],
        fused_params={"optimizer": OptimType.EXACT_ADAGRAD},
    )


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("kernel", "location"),
    [
        ("fused_uvm", EmbeddingLocation.MANAGED),
        ("fused_uvm_caching", EmbeddingLocation.MANAGED_CACHING),
    ],
)
def test_shards_in_host_memory_lie_where_the_plan_says(kernel, location):
    from torchrec.distributed.batched_embedding_kernel import BatchedFusedEmbeddingBag

    config = config_of_one_table(kernel)
    with FakeTensorMode():
        bags = BatchedFusedEmbeddingBag(config, dist.group.WORLD, CUDA)
        (shard,) = bags.state_dict()["item.weight"].local_shards()
    assert bags.emb_module.embedding_specs[0].location == location
    assert shard.tensor.device == CUDA
