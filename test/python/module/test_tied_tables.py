"""A table that another layer is tied to; compiled models; growth; and torch's own modules."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_tbe
from support.twins import (
    ADAGRAD,
    STORAGES,
    ShopTwin,
    rows_of,
    shop_batch,
    shop_loss,
    shop_tables,
    with_first_rows,
)
from torch_tbe import EmbeddingTables, OptimType, Table, WeightDecayMode

ITEMS, DIM = 30, 8


class NextItem(nn.Module):
    def __init__(self, items, recurrent):
        super().__init__()
        self.items, self.recurrent = items, copy.deepcopy(recurrent)

    def forward(self, history, targets):
        if isinstance(self.items, nn.Embedding):
            rows, weight = self.items(history), self.items.weight
        else:
            rows, weight = self.items({"item": history})["item"], self.items.weight("item")
        scores = self.recurrent(rows.cumsum(1)).tanh() @ weight[1:].T
        return nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten())


def tied_twins(rule=OptimType.ADAM, dense=torch.optim.Adam):
    embedding, layer = nn.Embedding(ITEMS, DIM, padding_idx=0), nn.Linear(DIM, DIM)
    tables = EmbeddingTables.from_modules({"item": embedding}, rule, 0.05, eps=1e-3)
    ours, twin = NextItem(tables, layer), NextItem(embedding, layer)
    optimizers = [dense(model.parameters(), lr=0.05, eps=1e-3) for model in (ours, twin)]
    return (ours, torch_tbe.optimizer(ours, optimizers[0])), (twin, optimizers[1])


def train_tied(model, optimizer, run=None, clips=True):
    generator = torch.Generator().manual_seed(0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in range(5):
        history, targets = torch.randint(ITEMS - 1, [2, 4 + step, 6], generator=generator)
        history[:, :2] = 0
        optimizer.zero_grad()
        (model if run is None else run)(history, targets).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        schedule.step()


def assert_tied_twins_agree(ours, twin):
    assert_close(ours.items.weight("item").detach(), twin.items.weight.detach())
    assert_close(ours.recurrent.state_dict(), twin.recurrent.state_dict())


@pytest.mark.kernels
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(
    "rules", [(OptimType.ADAM, torch.optim.Adam), (OptimType.EXACT_ADAGRAD, torch.optim.Adagrad)]
)
def test_a_tied_sequence_model_with_padding_trains_as_its_twin(rules, clips):
    ours, twin = tied_twins(*rules)
    train_tied(*ours, clips=clips)
    train_tied(*twin, clips=clips)
    assert_tied_twins_agree(ours[0], twin[0])


def test_a_tied_layer_does_not_train_the_padding():
    tables = EmbeddingTables([Table("t", 3, 2, padding_idx=1)], learning_rate=1)
    before = tables.weight("t").detach().clone()
    tables.weight("t").sum().backward()
    tables.fused_optimizer.step()
    assert_close(tables.weight("t").detach(), before - torch.tensor([[1.0], [0], [1]]))


def test_the_weight_has_the_decay_that_it_is_owed():
    decay = {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}
    tables = EmbeddingTables([Table("t", 3, 2)], learning_rate=0.5, **decay)
    for row in 0, 1, 1:
        tables.lookup("t", [row]).sum().backward()
        tables.fused_optimizer.step()
    expected = tables.lookup("t", [0, 1, 2])
    assert_close(tables.to_modules()["t"].weight, expected)
    assert_close(tables.weight("t"), expected)


@pytest.mark.parametrize(
    ("storage", "update_on"), [("cached", "step"), ("stored", "step"), ("in memory", "backward")]
)
def test_a_weight_that_cannot_take_a_gradient_says_so(storage, update_on):
    tables = EmbeddingTables([Table("t", 3, 2, **STORAGES[storage])], update_on=update_on)
    with pytest.raises(ValueError, match=r"weight\('t'\) has a gradient only"):
        tables.weight("t")
    with torch.no_grad():
        tables.weight("t")[1] = 5.0
    assert tables.lookup("t", 1).tolist() == [5, 5]


@pytest.fixture
def compile_counting():
    torch._dynamo.reset()
    graphs = []

    def compiled(model, backend="aot_eager", **options):
        def counted(graph, inputs):
            result = torch._dynamo.lookup_backend(backend)(graph, inputs)  # it may ask to restart
            graphs.append(graph)
            return result

        return torch.compile(model, backend=counted, fullgraph=True, **options)

    yield compiled, graphs
    torch._dynamo.reset()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_tied_model_is_one_graph(compile_counting, backend):
    (compiled, graphs), (ours, twin) = compile_counting, tied_twins()
    train_tied(*ours, run=compiled(ours[0], backend, dynamic=True))
    train_tied(*twin)
    assert_tied_twins_agree(ours[0], twin[0])
    assert len(graphs) == 1


@pytest.mark.parametrize("update_on", ["step", "backward"])
@pytest.mark.parametrize("concatenate", [False, True])
def test_all_kinds_of_features_are_one_graph(compile_counting, update_on, concatenate):
    compiled, graphs = compile_counting
    options = ADAGRAD | {"update_on": update_on, "skip_non_finite": True}
    tables, twin = with_first_rows(EmbeddingTables(shop_tables(), **options)), ShopTwin()
    adagrad = torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=0.01)
    ours = compiled(tables)
    for seed in range(3):
        batch = shop_batch(seed)
        batch["seen"] = batch["seen"][:, 0].clone() if concatenate else batch["seen"]
        output, expected = ours(batch, concatenate=concatenate), twin(batch)
        if concatenate:
            output, expected = {"all": output}, {"all": torch.cat(list(expected.values()), 1)}
        (shop_loss(output) + shop_loss(expected)).backward()
        for optimizer in tables.fused_optimizer, adagrad:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(rows_of(tables), [twin.user.detach(), twin.item.detach()])
    assert len(graphs) == 1


def test_a_nested_tensor_compiles(compile_counting):
    tables = with_first_rows(EmbeddingTables(shop_tables()))
    bags = [torch.tensor([1, 3, 5]), torch.tensor([7])]
    batch = {"liked": torch.nested.nested_tensor(bags, layout=torch.jagged)}
    assert torch.equal(compile_counting[0](tables)(batch)["liked"], tables(batch)["liked"])


@pytest.mark.parametrize("storage", ["cached", "stored"])
def test_tables_behind_a_cache_break_the_graph_and_train(storage):
    torch._dynamo.reset()
    eager, other = (
        with_first_rows(EmbeddingTables(shop_tables(**STORAGES[storage]))) for _ in range(2)
    )
    for tables, run in (eager, eager), (other, torch.compile(other, backend="aot_eager")):
        shop_loss(run(shop_batch(0))).backward()
        tables.fused_optimizer.step()
    assert_close(rows_of(other), rows_of(eager))


def test_export_gives_the_lookup():
    tables, batch = with_first_rows(EmbeddingTables(shop_tables())), shop_batch(0)
    program = torch.export.export(tables, (batch,))
    assert_close(program.module()(shop_batch(1)), ShopTwin()(shop_batch(1)))


@pytest.mark.parametrize("storage", ["in memory", "cached"])
def test_a_table_grows_in_mid_step_and_keeps_its_states(storage):
    options = ADAGRAD | {"initial_accumulator_value": 0.2}
    torch.manual_seed(0)
    growing = EmbeddingTables([Table("a", 5, 4, **STORAGES[storage]), Table("b", 6, 4)], **options)
    whole = EmbeddingTables([Table("a", 9, 4), Table("b", 6, 4)], **options)
    whole.load_pretrained("a", growing.lookup("a", range(5)), torch.arange(5))
    whole.load_pretrained("b", growing.lookup("b", range(6)))
    optimizers = growing.fused_optimizer, whole.fused_optimizer
    for ids in [1, 4], [4, 2], [4, 8]:
        loss = sum(shop_loss(each({"a": ids, "b": [5]})) for each in (growing, whole))
        if ids == [4, 2]:
            growing.resize("a", 9)
            added = growing.lookup("a", range(5, 9))
            whole.load_pretrained("a", added, torch.arange(5, 9))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    assert 1 / 3 < added.abs().max() <= 5**-0.5  # the range of the first five
    assert growing.tables["a"].rows == 9
    keys = [key for key in whole.state_dict() if key.endswith(("weight", "momentum1"))]
    assert all(torch.equal(growing.state_dict()[key], whole.state_dict()[key]) for key in keys)
    copy.deepcopy(growing).load_state_dict(whole.state_dict())


def test_growth_that_cannot_be_is_refused():
    tables = EmbeddingTables(
        [Table("a", 5, 8192), Table("s", 5, 4, **STORAGES["stored"])], update_on="backward"
    )
    with pytest.raises(ValueError, match="rows of table 'a' is 4; allowed are the integers 5"):
        tables.resize("a", 4)
    with pytest.raises(ValueError, match="'s' is stored"):
        tables.resize("s", 9)
    with pytest.raises(torch.OutOfMemoryError):
        tables.resize("a", 2**33 - 1)
    output = tables.lookup("a", [4])
    tables.resize("a", 6)
    with pytest.raises(RuntimeError, match="resized between a lookup and its backward"):
        output.sum().backward()
    tables.lookup("a", [5]).sum().backward()


def test_modules_go_there_and_back():
    modules = {
        "items": nn.Embedding(9, 4, padding_idx=-2),
        "liked": nn.EmbeddingBag(9, 4, mode="mean", padding_idx=7),
        "genre": nn.EmbeddingBag(5, 3, mode="sum").requires_grad_(False),
    }
    modules["liked"].weight = modules["items"].weight
    tables = EmbeddingTables.from_modules(modules)
    back, ids = tables.to_modules(), torch.tensor([[0, 2], [4, 4]])
    batch = {"items": ids + 3, "liked": ids + 3, "genre": ids}
    expected = {name: module(batch[name]) for name, module in modules.items()}
    assert_close(tables(batch), expected)
    assert_close({name: module(batch[name]) for name, module in back.items()}, expected)
    assert list(map(repr, back.values())) == list(map(repr, modules.values()))
    assert back["liked"].weight is back["items"].weight
    assert [each.weight.requires_grad for each in back.values()] == [True, True, False]
    assert (list(tables.tables), tables.frozen_tables) == (["items", "genre"], ["genre"])


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Embedding(3, 2, max_norm=1.0), "max_norm=1.0"),
        (nn.Embedding(3, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (nn.EmbeddingBag(3, 2, mode="max"), "'max'"),
        (nn.Embedding.from_pretrained(torch.ones(3, 2), padding_idx=0), "reads zeros"),
        (nn.Linear(3, 2), "is a Linear"),
    ],
)
def test_modules_that_would_compute_otherwise_are_refused(module, message):
    with pytest.raises(ValueError, match=message):
        EmbeddingTables.from_modules({"m": module})


@pytest.mark.parametrize("storage", STORAGES)
def test_a_cast_changes_only_the_output(storage):
    tables = with_first_rows(EmbeddingTables(shop_tables(**STORAGES[storage])))
    before = rows_of(tables)
    assert tables.bfloat16()({"user": [1]})["user"].dtype == torch.bfloat16
    assert all(map(torch.equal, before, rows_of(tables.float())))


def test_ported_modules_keep_their_order_and_their_spread():
    shared, other = nn.Embedding(500, 4), nn.Embedding(500, 4)
    modules, ids = {"query": shared, "user": other, "document": shared}, torch.tensor([1, 2])
    tables = EmbeddingTables.from_modules(modules)
    expected = torch.cat([module(ids) for module in modules.values()], 1)
    assert torch.equal(tables(dict.fromkeys(modules, ids), concatenate=True), expected)
    tables.resize("user", 1000)
    assert tables.weight("user")[500:].std().item() == pytest.approx(1, abs=0.1)


def test_a_compiled_weight_is_exact_and_can_be_set(compile_counting):
    tables = EmbeddingTables([Table("t", 9, 4)], output_dtype=torch.bfloat16)
    assert torch.equal(compile_counting[0](lambda: tables.weight("t") * 1)(), tables.weight("t"))
    with torch.no_grad():
        compile_counting[0](lambda: tables.weight("t")[7].fill_(2))()
    assert tables.lookup("t", 7).tolist() == [2] * 4


def test_resetting_all_modules_draws_new_rows():
    tables = EmbeddingTables([Table("t", 9, 4, padding_idx=0)])
    before = tables.weight("t").detach().clone()
    tables.apply(lambda module: getattr(module, "reset_parameters", tuple)())
    after = tables.weight("t")
    assert [after[1:].all(), (after != before)[1:].all(), after[0].any()] == [True, True, False]
