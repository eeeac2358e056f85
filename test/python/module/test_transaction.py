"""A load makes all of its changes or none, also under Ctrl-C."""

import signal

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.harness import assert_same_bits
from support.kinds import contents, make_kind
from support.lockstep import ADAM_WITH_DECAY, TABLES, train
from torch_tbe import OptimType, pack_bags
from torch_tbe.distributed import ShardedEmbeddingBags, Table
from torch_tbe.optim import CombinedOptimizer

pytestmark = pytest.mark.host


class CtrlC(TorchDispatchMode):
    """Sends this process a SIGINT right after the first call of an op that writes anything."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is self.op and result.numel() > 0:
            self.op = None
            signal.raise_signal(signal.SIGINT)
        return result


@pytest.fixture(autouse=True)
def _default_handler():
    """A process that was started in the background ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def interrupt(op, function, *arguments):
    with pytest.raises(KeyboardInterrupt), CtrlC(op):
        function(*arguments)


def trained(kind, steps, folder=None):
    return train(make_kind(kind, TABLES, folder, **ADAM_WITH_DECAY), range(steps))


@pytest.mark.parametrize("kind", ["in memory", "cached"])
def test_a_module_loads_whole(kind):
    source, module = trained(kind, 5), trained(kind, 1)
    interrupt(torch.ops.aten.copy_.default, module.load_state_dict, source.state_dict())
    assert_same_bits(contents(module), contents(source))
    assert module.get_optimizer_step() == 5


def test_the_optimizers_of_a_combination_load_together():
    sources, modules = ([trained("in memory", steps) for _ in range(2)] for steps in (5, 1))
    saved = CombinedOptimizer(each.fused_optimizer for each in sources).state_dict()
    combined = CombinedOptimizer(each.fused_optimizer for each in modules)
    interrupt(torch.ops.aten.copy_.default, combined.load_state_dict, saved)
    for module, source in zip(modules, sources, strict=True):
        assert_same_bits(contents(module)[len(TABLES) :], contents(source)[len(TABLES) :])
        assert module.get_optimizer_step() == 5


def test_a_snapshot_loads_with_its_step_and_is_flushed(tmp_path):
    module = trained("on SSD", 2, tmp_path / "store")
    module.snapshot(tmp_path / "snapshot")
    expected = contents(module)
    train(module, range(2, 6)).flush()
    interrupt(torch.ops.aten.fill_.Scalar, module.load_snapshot, tmp_path / "snapshot")
    assert_same_bits(contents(module), expected)
    module.close(flush=False)
    assert trained("on SSD", 0, tmp_path / "store").get_optimizer_step() == 2


def test_all_groups_of_sharded_tables_load_together():
    tables = [Table("a", 5, 2), Table("b", 5, 2, fused_params={"optimizer": OptimType.ADAM})]
    source, bags = ShardedEmbeddingBags(tables), ShardedEmbeddingBags(tables)
    source(*pack_bags([[1], [2]])).sum().backward()
    interrupt(torch.ops.aten.copy_.default, bags.load_state_dict, source.state_dict())
    for name in "ab":
        assert_same_bits([bags.local_shard(name).weights], [source.local_shard(name).weights])
        assert bags.state_dict()[f"embedding_bags.{name}.step"] == 1
