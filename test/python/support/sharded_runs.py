"""Runs sharded tables beside single-process modules that get the joined batch.

Every rank draws all ranks' batches from one seed, so that each can check its own results.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from support.harness import assert_close, with_hyper_parameters
from torch_tbe import OptimType, PoolingMode, TableBatchedEmbeddingBags
from torch_tbe.distributed import (
    ColumnWise,
    Embeddings,
    Replicated,
    RowWise,
    ShardedEmbeddingBags,
    Table,
    TableWise,
)

TABLES = [
    Table("user", 23, 8),
    Table("item", 11, 6, ["item", "history"], pooling=PoolingMode.MEAN),
    Table("word", 17, 5, ["title", "query"], pooling=PoolingMode.NONE),
    Table("tiny", 2, 3),  # has fewer rows, and columns, than there may be ranks
]
NAMES = [table.name for table in TABLES]
KINDS = {
    "table-wise": lambda size: {name: TableWise(t % (size - 1)) for t, name in enumerate(NAMES)},
    "row-wise": lambda size: dict.fromkeys(NAMES, RowWise()),
    "column-wise": lambda size: dict.fromkeys(NAMES, ColumnWise()),
    "replicated": lambda size: dict.fromkeys(NAMES, Replicated()),
    "mixed": lambda size: {
        "user": RowWise(range(size - 1)[::-1]),
        "item": Replicated(),
        "word": TableWise(0),
        "tiny": RowWise(),
    },
}
ID_RANGE = 2**63 - 1
STORE_ARGUMENTS = ("ssd_storage_directory", "backend_type", "cache_bytes", "cache_sets")


def on_ssd(table, **store):
    """The same table as one of raw ids."""
    params = {"cache_bytes": 1 << 16} | (table.fused_params or {}) | store
    return replace(table, fused_params=params)


def is_on_ssd(table):
    return any(name in (table.fused_params or {}) for name in STORE_ARGUMENTS)


def raw_ids(rows):
    """What an SSD table calls the rows of its single-process twin."""
    return torch.where(rows < 0, rows, ID_RANGE - 1 - rows * 0x123456789ABC)


class Bags(NamedTuple):
    """One rank's part of one feature."""

    lengths: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gradient: torch.Tensor


def draw_bags(table, count, longest, generator):
    lengths = torch.randint(longest + 1, [count], generator=generator)
    ids = torch.randint(-1, table.rows, [int(lengths.sum())], generator=generator)
    rows = len(ids) if table.pooling == PoolingMode.NONE else count
    weights, gradient = (
        torch.rand(shape, generator=generator) * 2 - 1 for shape in ([len(ids)], [rows, table.dim])
    )
    return Bags(lengths, ids, weights, gradient)


def offsets_of(lengths):
    return torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)


class Twins:
    def __init__(self, world, plan, tables=TABLES, divide=True, device="cpu", **fused_params):
        """`device` is that of the sharded tables; the single modules are on the CPU."""
        self.world, self.tables, self.device = world, tables, device
        self.divisor = world.size if divide else 1
        self.max_gradient = fused_params.get("max_gradient", torch.inf)
        fused_params = with_hyper_parameters(fused_params)
        self.bags = ShardedEmbeddingBags(
            [replace(table, rows=ID_RANGE) if is_on_ssd(table) else table for table in tables],
            fused_params,
            plan,
            process_group=world.group,
            device=device,
            gradient_division=divide,
        )
        self.singles = {table.name: self._single(table, fused_params) for table in tables}

    def _single(self, table, shared):
        options = shared | (table.fused_params or {})
        return TableBatchedEmbeddingBags(
            [(table.rows, table.dim)],
            [0] * len(table.features or [0]),
            pooling_mode=table.pooling,
            **{name: value for name, value in options.items() if name not in STORE_ARGUMENTS},
        )

    def fill(self, sharded=True):
        generator = torch.Generator().manual_seed(1)
        for table in self.tables:
            values = torch.rand(table.rows, table.dim, generator=generator) * 2 - 1
            self.singles[table.name].split_embedding_weights()[0].copy_(values)
            if sharded:
                ids = raw_ids(torch.arange(table.rows)) if is_on_ssd(table) else None
                self.bags.load_pretrained(table.name, values, ids)
        return self

    def draw(self, seed, variable=False, size=None):
        """Per feature, its table and each rank's bags. Rank 1 has only empty ones, rank 2 none."""
        generator, result = torch.Generator().manual_seed(seed), []
        for table in self.tables:
            for _ in table.features or [0]:
                counts = [5, 2, 0 if seed % 2 else 3, 4][: size or self.world.size]
                extra = [len(result) % 3 * (rank != 3) * variable for rank in range(len(counts))]
                longest = [0 if rank == 1 and seed % 3 == 0 else 3 for rank in range(len(counts))]
                shapes = zip(counts, extra, longest, strict=True)
                result.append(
                    (table, [draw_bags(table, a + b, n, generator) for a, b, n in shapes])
                )
        return result

    def arguments(self, batch, weighted=False, variable=False):
        own = [bags[self.world.rank] for _, bags in batch]
        ids = [
            raw_ids(b.ids) if is_on_ssd(t) else b.ids for (t, _), b in zip(batch, own, strict=True)
        ]
        arguments = {"indices": torch.cat(ids), "offsets": offsets_of(b.lengths for b in own)}
        if weighted:
            arguments["per_sample_weights"] = torch.cat([b.weights for b in own])
        arguments = {
            name: values.to(self.device).requires_grad_(values.is_floating_point())
            for name, values in arguments.items()
        }
        if variable:  # only on some ranks, since the two forms may mix
            sizes = [len(bags.lengths) for bags in own]
            arguments["batch_size_per_feature"] = sizes if len(set(sizes)) > 1 else None
        return arguments

    def step(self, seed, weighted=False, variable=False, arguments=None):
        """One step on both sides. Checks this rank's output and per-sample gradient."""
        batch, rank = self.draw(seed, variable), self.world.rank
        arguments = arguments or self.arguments(batch, weighted, variable)
        output = self.bags(**arguments)
        pooled, sequences = output if isinstance(output, Embeddings) else (output, {})
        outputs = [pooled, *sequences.values()]
        expected, weight_gradients = self.step_singles(batch, weighted)

        def arrange(per_feature):
            kinds = [table.pooling == PoolingMode.NONE for table, _ in batch]
            own = [(kind, parts[rank]) for kind, parts in zip(kinds, per_feature, strict=True)]
            blocks = [block for is_sequence, block in own if not is_sequence]
            is_flat = arguments.get("batch_size_per_feature")
            joined = torch.cat([b.flatten() for b in blocks]) if is_flat else torch.cat(blocks, 1)
            return [joined, *(rows for is_sequence, rows in own if is_sequence)]

        for actual, wanted in zip(outputs, arrange(expected), strict=True):
            assert_close(actual, wanted, f"the output of step {seed}")
        if pooled.requires_grad:
            gradients = arrange([[b.gradient for b in f] for _, f in batch])
            torch.autograd.backward(outputs, [each.to(self.device) for each in gradients])
        if weighted:
            wanted = torch.cat([parts[rank] for parts in weight_gradients]) * self.divisor
            assert_close(arguments["per_sample_weights"].grad, wanted, "per-sample", scale=8**0.5)

    def step_singles(self, batch, weighted=False):
        """Per feature and rank: the outputs, and the gradients of the per-sample weights."""
        outputs, weight_gradients = [], []
        for table in self.tables:
            features = [bags for its_table, bags in batch if its_table is table]
            joined = [bags for feature in features for bags in feature]
            ids = torch.cat([bags.ids for bags in joined])
            weights = torch.cat([bags.weights for bags in joined]).requires_grad_()
            single = self.singles[table.name]
            if table.pooling == PoolingMode.NONE:
                ends = [torch.tensor([sum(len(bags.ids) for bags in f)]) for f in features]
                output = single(ids, offsets_of(ends)) * (weights[:, None] if weighted else 1)
            else:
                sizes = [[sum(len(bags.lengths) for bags in feature)] for feature in features]
                offsets = offsets_of(bags.lengths for bags in joined)
                output = single(ids, offsets, weights if weighted else None, None, sizes)
                output = output.view(-1, table.dim)
            gradient = torch.cat([bags.gradient for bags in joined]) / self.divisor
            if table.pooling == PoolingMode.NONE:  # weighted out here, so clipped out here
                gradient = gradient.clamp(-self.max_gradient, self.max_gradient)
            if output.requires_grad:
                output.backward(gradient)
            rows = iter(output.detach().split([len(bags.gradient) for bags in joined]))
            outputs += [[next(rows) for _ in feature] for feature in features]
            if weighted:
                parts = iter(weights.grad.split([len(bags.ids) for bags in joined]))
                weight_gradients += [[next(parts) for _ in feature] for feature in features]
        return outputs, weight_gradients

    def train(self, seeds, **options):
        for seed in seeds:
            self.step(seed, **options)
        self.check()
        return self

    def check(self, states=None):
        """This rank's shards hold what the single modules do. `states` is for unfused tables."""
        for table in self.tables:
            single, shard = self.singles[table.name], self.bags.local_shard(table.name)
            if shard is None:
                continue
            own_states = (states or self.singles)[table.name].split_optimizer_states()[0]
            wanted = [single.split_embedding_weights()[0], *own_states]
            actual = [shard.weights, *shard.states.values()]
            rows = torch.tensor(shard.rows[: table.rows], dtype=torch.int64)
            if is_on_ssd(table):
                existing = torch.cat([rows[:0], *shard.weights.ids()])
                rows = rows[torch.isin(raw_ids(rows), existing)]
                assert len(rows) == len(existing)
                actual = [view[raw_ids(rows)] for view in actual]
            for name, found, whole in zip(["weights", *shard.states], actual, wanted, strict=True):
                part = whole[rows][:, shard.columns] if whole.dim() == 2 else whole[rows]
                if found.is_floating_point():
                    assert_close(found, part, f"{name} of {table.name}")
                else:
                    assert torch.equal(found.cpu(), part), f"{name} of {table.name}"
        if states is None and self.singles[self.tables[0].name].optimizer != OptimType.NONE:
            steps = {o.state_dict()["step"] for _, o in self.bags.fused_optimizer.optimizers}
            assert max(steps) == max(s.get_optimizer_step() for s in self.singles.values())


def local_tensors(bags):
    """Copies of all that this rank holds in memory."""
    shards = filter(None, map(bags.local_shard, bags.plan))
    views = [view for shard in shards for view in (shard.weights, *shard.states.values())]
    return [view.clone() for view in views if isinstance(view, torch.Tensor)]
