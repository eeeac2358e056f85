"""One rank's part of a TorchRec model. test_torchrec.py drives it in two processes."""

import itertools
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding.dynamic_sharding import output_sharding_plan_delta_single
from torchrec.distributed.types import ShardingPlan
from torchrec.distributed.utils import EmbeddingQuantizationUtils, _group_sharded_modules
from torchrec.optim import RowWiseAdagrad

import torch_tbe.torchrec

# Fused parameters come as names, and reach TorchRec as FBGEMM's enums, as a user's do.
ENUMS = {
    "optimizer": EmbOptimType,
    "weight_decay_mode": WeightDecayMode,
    "bounds_check_mode": BoundsCheckMode,
}


class Model(torch.nn.Module):
    def __init__(self, sparse, features):
        super().__init__()
        self.is_pooled = isinstance(sparse, EmbeddingBagCollection)
        self.sparse, self.features = sparse, features
        self.scale = torch.nn.Parameter(torch.ones(()))  # gives DDP something to wrap

    def forward(self, batch):
        output = self.sparse(batch)
        if self.is_pooled:
            return self.scale * torch.cat([output[key] for key in self.features], dim=1)
        return self.scale * torch.cat([output[key].values() for key in self.features])


def make_collection(tables, pooling, weighted, data_type):
    configs = [
        {
            "name": name,
            "num_embeddings": rows,
            "embedding_dim": dim,
            "feature_names": features,
            "data_type": DataType[data_type],
        }
        for name, (rows, dim, features) in tables.items()
    ]
    meta = torch.device("meta")
    if pooling == "NONE":
        return EmbeddingCollection([EmbeddingConfig(**each) for each in configs], device=meta)
    configs = [EmbeddingBagConfig(**each, pooling=PoolingType[pooling]) for each in configs]
    return EmbeddingBagCollection(configs, is_weighted=weighted, device=meta)


def gather(sharded_tensors):
    """The whole of each ShardedTensor that some rank has, by name."""
    local = [
        (name, sharded.size(), shard.metadata.shard_offsets, shard.tensor.clone())
        for name, sharded in sharded_tensors.items()
        for shard in sharded.local_shards()
    ]
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, local)
    result = {}
    for name, size, starts, tensor in itertools.chain.from_iterable(shards):
        box = [slice(at, at + length) for at, length in zip(starts, tensor.shape, strict=True)]
        result.setdefault(name, tensor.new_zeros(size))[tuple(box)] = tensor
    return result


class Job:
    def __init__(
        self,
        kernels,
        tables,
        plan,
        fused_params,
        pooling="SUM",
        weighted=False,
        data_type="FP32",
        table_params=None,
        seed=0,
    ):
        """`table_params` gives tables rowwise Adagrads of their own, with those arguments."""
        self.kernels = kernels
        self.features = [feature for _, _, features in tables.values() for feature in features]
        fused_params = {k: ENUMS[k][v] if k in ENUMS else v for k, v in fused_params.items()}
        kind = EmbeddingCollectionSharder if pooling == "NONE" else EmbeddingBagCollectionSharder
        self.sharder = kind(fused_params=fused_params)
        self.unsharded = make_collection(tables, pooling, weighted, data_type)
        for table, arguments in (table_params or {}).items():
            weights = [p for name, p in self.unsharded.named_parameters() if f".{table}." in name]
            _apply_optimizer_in_backward(RowWiseAdagrad, weights, arguments, register_hook=False)
        torch.manual_seed(seed + dist.get_rank())
        self.model = self._with_kernels(
            DistributedModelParallel,
            Model(self.unsharded, self.features),
            device=torch.device("cpu"),
            plan=ShardingPlan({"sparse": self._plan(plan)}),
            sharders=[self.sharder],
        )

    def _with_kernels(self, function, *args, **kwargs):
        """So every model also trains after `uninstall()`."""
        if self.kernels == "ours":
            torch_tbe.torchrec.install()
        try:
            return function(*args, **kwargs)
        finally:
            torch_tbe.torchrec.uninstall()

    def _plan(self, plan):
        """`plan` has for each table the name of a function of TorchRec's, and its arguments."""
        return sharding_plan.construct_module_sharding_plan(
            self.unsharded,
            {
                table: getattr(sharding_plan, kind)(*arguments, compute_kernel="fused")
                for table, (kind, *arguments) in plan.items()
            },
            self.sharder,
            local_size=dist.get_world_size(),
            world_size=dist.get_world_size(),
            device_type="cpu",
        )

    def step(self, inputs, installed=False):
        """Trains on this rank's input. Returns the output."""
        batch, gradient, samples = inputs[dist.get_rank()]
        features = KeyedJaggedTensor(
            self.features,
            batch.indices,
            batch.per_sample_weights,
            batch.offsets.diff(),
            stride_per_key_per_rank=batch.batch_size_per_feature_per_rank,
            inverse_indices=None if samples is None else (self.features, samples),
        )
        if installed:
            torch_tbe.torchrec.install()
        try:
            output = self.model(features)
        finally:
            torch_tbe.torchrec.uninstall()
        output.backward(gradient)
        self.model.fused_optimizer.step()
        return output.detach()

    def kernel_types(self):
        modules = _group_sharded_modules(self.model)
        is_ours = [isinstance(each, torch_tbe.TableBatchedEmbeddingBags) for each in modules]
        return {"ours" if each else "fbgemm" for each in is_ours}

    def tables(self):
        """Whole weights and states, under the names that the state dicts give them."""
        weights = {k: v for k, v in self.model.state_dict().items() if k != "scale"}
        states = {
            f"{name}:{key}": state
            for name, of_table in self.model.fused_optimizer.state_dict()["state"].items()
            for key, state in of_table.items()
            if type(state) is not torch.Tensor  # the step
        }
        return gather(weights | states)

    def parameters_match_state_dict(self):
        state = self.model.state_dict()
        return {
            name: torch.equal(parameter.data, state[name].local_shards()[0].tensor)
            for name, parameter in self.model.named_parameters()
            if name != "scale" and state[name].local_shards()
        }

    def save(self, folder):
        dist.checkpoint.save(self._checkpoint(), checkpoint_id=folder)

    def load(self, folder):
        checkpoint = self._checkpoint()
        dist.checkpoint.load(checkpoint, checkpoint_id=folder)
        self.model.load_state_dict(checkpoint["model"])
        self.model.fused_optimizer.load_state_dict(checkpoint["optimizer"])

    def _checkpoint(self):
        optimizer = self.model.fused_optimizer
        return {"model": self.model.state_dict(), "optimizer": optimizer.state_dict()}

    def load_from(self, other, without_steps=False):
        self.model.load_state_dict(other.model.state_dict())
        saved = other.model.fused_optimizer.state_dict()
        for states in saved["state"].values() if without_steps else []:
            del states[next(name for name in states if name.endswith(".iter"))]
        self._with_kernels(lambda: self.model.fused_optimizer.load_state_dict(saved))

    def set_optimizer_step(self, step):
        self.model.fused_optimizer.set_optimizer_step(step)

    def step_with_a_scaler(self):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(torch.ones(()))
        scaler.step(self.model.fused_optimizer)

    def require_grad(self, table, value):
        for name, parameter in self.model.named_parameters():
            if f".{table}." in name:
                parameter.requires_grad_(value)

    def reshard(self, plan):
        delta = output_sharding_plan_delta_single(self.model.plan.plan["sparse"], self._plan(plan))
        self._with_kernels(self.model.reshard, {"sparse": delta}, "sparse")

    def _keyed_optimizers(self):
        return [
            pair
            for _, collection in self.model.fused_optimizer.optimizers
            for pair in collection.optimizers
        ]

    def keys(self):
        """Per table here, its key in the combined optimizer and that of its fused optimizer."""
        return {
            name.split(".")[1]: (key, optimizer.optimizer_key)
            for key, optimizer in self._keyed_optimizers()
            for name in optimizer.params
        }

    def set_learning_rate(self, key, learning_rate):
        for its_key, optimizer in self._keyed_optimizers():
            if its_key == key:
                optimizer.param_groups[0]["lr"] = learning_rate
        self.model.fused_optimizer.zero_grad()

    def quantize(self):
        self._with_kernels(
            lambda: EmbeddingQuantizationUtils().quantize_embedding_modules(
                self.model, DataType.FP16
            )
        )

    def changes_in_torchrec(self, installs):
        """The names in TorchRec that differ after `install()`, and then after `uninstall()`."""
        before = torchrec_namespace()

        def changes():
            now = torchrec_namespace()
            return [
                str(name) for name, value in before.items() if now.get(name, value) is not value
            ]

        for _ in range(installs):
            torch_tbe.torchrec.install()
        while_installed = changes()
        torch_tbe.torchrec.uninstall()
        return while_installed, changes()


def torchrec_namespace():
    """What TorchRec's modules and their classes hold."""
    owners = {name: each for name, each in sys.modules.items() if name.startswith("torchrec.")}
    values = {f"{name}.{k}": v for name, each in owners.items() for k, v in vars(each).items()}
    classes = {name: each for name, each in values.items() if isinstance(each, type)}
    members = {(each, k): v for each in classes.values() for k, v in vars(each).items()}
    return values | members
