"""Tables that are read but not trained."""

import pytest
import torch

from support.batches import random_batch
from support.harness import (
    DEVICE,
    CheckedModule,
    assert_close,
    assert_same_bits,
    make_module,
    snapshot,
)
from support.lockstep import ADAM_WITH_DECAY, GLOBAL_DECAY, ROWS, TABLES, train, twins
from torch_tbe import OptimType

pytestmark = pytest.mark.kernels


def table_of(module, table):
    values = [module.split_embedding_weights()[table], *module.split_optimizer_states()[table]]
    return [each.clone() for each in values]


def read_first_table(module):
    offsets = torch.arange(2 * ROWS[0] + 1, device=DEVICE).clamp(max=ROWS[0])
    return module(torch.arange(ROWS[0], device=DEVICE), offsets).detach()


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_table_stays_and_the_other_trains_as_before(frozen):
    module, unfrozen = twins(table_names=["user", "item"], **ADAM_WITH_DECAY)
    module.freeze(module.table_names[frozen])
    before = table_of(module, frozen)
    for each in (module, unfrozen):
        train(each, range(4))
    assert module.frozen_tables == [frozen]
    assert_same_bits(table_of(module, frozen), before)
    assert_same_bits(table_of(module, 1 - frozen), table_of(unfrozen, 1 - frozen))


def test_unfreezing_resumes_training():
    checked = CheckedModule(TABLES, optimizer=OptimType.ADAM)
    checked.module.freeze()
    checked.module.unfreeze([0, 1])
    checked.train()


@pytest.mark.parametrize("optimizer", [OptimType.ADAM, OptimType.NONE])
@pytest.mark.parametrize("way", ["freeze", "requires_grad_"])
def test_with_all_frozen_only_per_sample_weights_get_a_gradient(way, optimizer):
    checked = CheckedModule(TABLES, optimizer=optimizer)
    module, before = checked.module, snapshot(checked.module)
    module.freeze() if way == "freeze" else module.requires_grad_(False)
    assert not module(**random_batch(ROWS).arguments(DEVICE)).requires_grad

    batch = random_batch(ROWS, weighted=True)
    arguments, lookup = batch.arguments(DEVICE), checked.reference.forward(**batch.arguments())
    module(**arguments).sum().backward()
    expected = checked.reference.backward(lookup, torch.ones_like(lookup.output))
    assert_close(arguments["per_sample_weights"].grad, expected.per_sample_weights)
    assert_same_bits(snapshot(module), before)
    assert module.get_optimizer_step() == 0
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_frozen_table_gets_no_sparse_gradient():
    module, unfrozen = twins(optimizer=OptimType.NONE)
    module.freeze([0])
    ours, theirs = (train(each, [0]).split_embedding_gradients() for each in (module, unfrozen))
    assert ours[0]._nnz() == 0 < theirs[0]._nnz()
    assert_same_bits([ours[1].to_dense()], [theirs[1].to_dense()])


@pytest.mark.parametrize("loads", [False, True], ids=["trained here", "loaded when frozen"])
def test_global_decay_stops_where_the_table_was_frozen(loads):
    source = train(make_module(TABLES, **GLOBAL_DECAY), range(4))
    expected = read_first_table(source)
    module = make_module(TABLES, **GLOBAL_DECAY) if loads else source
    module.freeze([0])
    if loads:
        module.load_state_dict(source.state_dict())
    assert_close(read_first_table(train(module, range(4, 8))), expected)


@pytest.mark.parametrize("order", [1, -1], ids=["module first", "optimizer first"])
def test_loading_module_and_optimizer_pays_a_frozen_tables_decay_once(order):
    source = train(make_module(TABLES, **GLOBAL_DECAY), range(4))
    module = make_module(TABLES, **GLOBAL_DECAY)
    module.freeze([0])
    for target, saved in [(module, source), (module.fused_optimizer, source.fused_optimizer)][
        ::order
    ]:
        target.load_state_dict(saved.state_dict())
    assert_close(read_first_table(module), read_first_table(source))


@pytest.mark.parametrize("unknown", [2, "movie"])
def test_an_unknown_table_freezes_none(unknown):
    module = make_module(TABLES, table_names=["user", "item"])
    with pytest.raises(ValueError, match=str(unknown)):
        module.freeze([0, unknown])
    assert module.frozen_tables == []
