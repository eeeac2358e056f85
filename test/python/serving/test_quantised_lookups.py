"""What quantised rows hold, and what each back end reads from them."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from support.serving import BITS, DTYPES, FLOATS, scales_of, unpack
from torch_tbe import BoundsCheckMode, PoolingMode, TableBatchedEmbeddingBags, pack_bags
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

pytestmark = pytest.mark.kernels

ROWS = 50


def module_of(weights, **options):
    module = TableBatchedEmbeddingBags([tuple(each.shape) for each in weights], **options)
    for own, given in zip(module.split_embedding_weights(), weights, strict=True):
        own.copy_(given)
    return module


def random_bags(features, bags=5, longest=9):
    lengths = torch.randint(longest + 1, [features, bags]).tolist()
    return [[torch.randint(ROWS, [n]).tolist() for n in own] for own in lengths]


@pytest.mark.parametrize("dtype", BITS)
def test_no_value_is_off_by_more_than_half_a_step(dtype):
    spreads = 10 ** torch.linspace(-9, 4, 400)[:, None]
    centres = torch.cat([torch.zeros(200, 1), torch.randn(200, 1)])[torch.randperm(400)]
    special = torch.tensor([[0.0, 0], [0.1, 0.1], [-65504, 65504], [-1e-30, 1e-30], [-0.0, -3]])
    weights = torch.cat([torch.randn(400, 38) * spreads + centres, special.repeat(1, 19)])
    served = module_of([weights]).for_inference(dtype)
    (packed,) = served.packed_rows()
    steps = scales_of(packed)
    assert packed.shape == (405, 4 + -(-38 * BITS[dtype] // 8))
    # The codes are chosen in FP32, which can miss a tie by so much.
    assert ((unpack(packed, dtype, 38) - weights).abs() <= steps * 0.5001).all()
    # The step is the least one, but for the rounding of the bias and the scale to FP16.
    low, high = weights.double().aminmax(dim=1, keepdim=True)
    widest = (high - low + low.abs() * 2**-10 + 2**-24) / (2 ** BITS[dtype] - 1)
    assert (steps <= widest * (1 + 2**-10) + 2**-24).all()
    assert torch.equal(served.lookup(0, torch.arange(405)), unpack(packed, dtype, 38).float())


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_rounded_as_torch_rounds_them(dtype):
    weights = torch.cat([torch.randn(ROWS, 9), torch.tensor([[torch.inf] * 9])])
    (packed,) = module_of([weights]).for_inference(dtype).packed_rows()
    assert torch.equal(packed, weights.to(FLOATS[dtype]).view(torch.uint8))


@pytest.mark.parametrize(
    ("dtype", "value"), [("int8", torch.nan), ("int4", -torch.inf), ("int2", 7e4), ("fp16", 7e4)]
)
def test_a_value_that_does_not_fit_is_refused(dtype, value):
    weights = [torch.zeros(ROWS, 4), torch.zeros(ROWS, 4)]
    weights[1][41, 2] = value
    with pytest.raises(ValueError, match=rf"table 1 \('b'\) has {value:g} in column 2 of id 41"):
        module_of(weights, table_names=["a", "b"]).for_inference(dtype)


@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("dtype", [*DTYPES, "mixed"])
def test_bags_are_pooled_from_the_packed_rows(dtype, mode):
    dims = [1, 3, 8, 13, 16, 24, 33, 64, 100, 128, 129, 300]
    dtypes = [DTYPES[t % 6] if dtype == "mixed" else dtype for t in range(len(dims))]
    pooling = PoolingMode.MEAN if mode == "mean" else PoolingMode.SUM
    module = module_of([torch.randn(ROWS, dim) for dim in dims], pooling_mode=pooling)
    served = module.for_inference(dict(enumerate(dtypes)))
    tables = list(map(unpack, served.packed_rows(), dtypes, dims))
    for longest in 2, 9:  # CUDA has a kernel for short bags
        bags = random_bags(len(dims), longest=longest)
        indices, offsets = pack_bags(bags)
        weights = torch.rand(len(indices)) if mode == "weighted" else None
        expected = []
        for t, table in enumerate(tables):
            own = slice(offsets[5 * t], offsets[5 * t + 5])
            expected.append(
                functional.embedding_bag(
                    indices[own],
                    table,
                    offsets[5 * t : 5 * t + 5] - own.start,
                    mode="mean" if mode == "mean" else "sum",
                    per_sample_weights=None if weights is None else weights[own].double(),
                )
            )
        assert_close(served(indices, offsets, weights), torch.cat(expected, 1).float())
        assert torch.equal(served(indices.int(), offsets.int()), served(indices, offsets))


@pytest.mark.parametrize("output_dtype", FLOATS.values())
def test_a_sequence_of_tables_with_different_row_types(output_dtype):
    options = {"pooling_mode": PoolingMode.NONE, "output_dtype": output_dtype}
    module = module_of([torch.randn(ROWS, 21) for _ in DTYPES], **options)
    served = module.for_inference(dict(enumerate(DTYPES)))
    expected = []
    for packed, dtype in zip(served.packed_rows(), DTYPES, strict=True):
        rows = unpack(packed, dtype, 21).float()
        expected += [rows[49], torch.zeros(21), rows[0]]
    output = served(torch.tensor([49, -1, 0] * 6), torch.arange(0, 19, 3))
    assert torch.equal(output, torch.stack(expected).to(output_dtype))


@pytest.mark.parametrize("mode", ["SUM", "MEAN", "weighted"])
@pytest.mark.parametrize("dtype", [*BITS, "fp16", "fp32"])
def test_fbgemm_gives_our_outputs_from_our_rows(dtype, mode):
    # tools/gpu_check.py runs this file too, on machines that may lack FBGEMM.
    fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    dims, pooling = [16, 40, 128], mode.replace("weighted", "SUM")
    module = module_of([torch.randn(ROWS, dim) for dim in dims], pooling_mode=PoolingMode[pooling])
    served = module.for_inference(dtype)
    theirs = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", ROWS, dim, fbgemm.SparseType(dtype), fbgemm.EmbeddingLocation.HOST) for dim in dims],
        device="cpu",
        pooling_mode=fbgemm.PoolingMode[pooling],
        output_dtype=fbgemm.SparseType.FP32,
    )
    theirs.initialize_weights()
    places = theirs.split_embedding_weights(split_scale_shifts=False)
    for (target, _), packed in zip(places, served.packed_rows(), strict=True):
        target.copy_(packed)
    indices, offsets = pack_bags(random_bags(len(dims), bags=20))
    weights = torch.rand(len(indices)) if mode == "weighted" else None
    assert_close(served(indices, offsets, weights), theirs(indices.int(), offsets.int(), weights))


def test_variable_batch_sizes():
    module = module_of([torch.randn(ROWS, 8), torch.randn(ROWS, 5)], feature_table_map=[1, 0, 1])
    batch = torch.randint(ROWS, [20]), torch.arange(0, 21, 2)
    sizes = {"batch_size_per_feature_per_rank": [[1, 2], [0, 3], [4, 0]]}
    assert torch.equal(module.for_inference()(*batch, **sizes), module(*batch, **sizes))


def stored(rows, dim, **options):
    return SSDTableBatchedEmbeddingBags([(rows, dim)], backend_type=BackendType.DRAM, **options)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 8, 1000])
def test_a_hashed_table_finds_each_of_its_ids_and_no_other(count):
    module = stored(None, 6, pooling_mode=PoolingMode.NONE)
    ids = torch.cat([torch.randint(-(2**63), 2**63 - 1, [count]), torch.arange(count + 1) << 32])
    known, rows = ids[::2][:count], torch.randn(count, 6)
    module.split_embedding_weights()[0][known] = rows
    served = module.for_inference()
    assert torch.equal(served.row_ids()[0], known.sort().values)
    assert torch.equal(served(known, torch.tensor([0, count])), rows)
    assert not served.lookup(0, torch.cat([ids[1::2], torch.tensor([-1, 5])])).any()


@pytest.mark.parametrize("precision", FLOATS.values())
def test_a_stored_table_of_declared_size_reads_its_first_weights(precision):
    module = stored(2**50, 21, weights_precision=precision, ssd_uniform_init_upper=0.3)
    module(*pack_bags([[3, 2**49]])).sum().backward()
    batch = pack_bags([[3, 4, 2**49, 2**50 - 1, -1]])
    expected = module.eval()(*batch).detach()
    assert torch.equal(module.for_inference()(*batch), expected)
    assert_close(module.for_inference("int8")(*batch), expected, rtol=0, atol=0.32 / 255 / 2)


def test_bad_input_raises_at_once_or_is_repaired_as_in_training():
    weights = torch.randn(ROWS, 4)
    served = module_of([weights], table_names=["a"]).for_inference()
    with pytest.raises(ValueError, match=r"index 50 at position 1 \(feature 0, table 0 \('a'\)\)"):
        served(*pack_bags([[3, ROWS]]))
    with pytest.raises(ValueError, match="offset 9 at position 1"):
        served(torch.tensor([1, 2]), torch.tensor([0, 9, 2]))
    served.bounds_check_mode = BoundsCheckMode.IGNORE
    assert torch.equal(served(*pack_bags([[3, ROWS, -7]])), weights[[3, 0, 0]])
    served.bounds_check_mode = BoundsCheckMode.WARNING
    with pytest.warns(UserWarning, match="index 50 at position 1"):
        outputs = [served(*pack_bags([[3, ROWS, -7]])) for _ in range(2)]  # CUDA warns late
    assert all(torch.equal(output, weights[[3, 0, 0]]) for output in outputs)
    assert served.bounds_check_warning == 4


def test_an_id_without_a_row_adds_nothing_whatever_its_weight():
    served = stored(None, 4).for_inference("int4")
    weights = torch.tensor([torch.nan, torch.inf])
    assert not served(torch.tensor([5, -1]), torch.tensor([0, 2]), weights).any()


def call_op(columns, size=256):
    buffers, tables = [torch.zeros(size, dtype=torch.uint8)], torch.tensor([columns])
    batch = torch.tensor([0]), torch.tensor([1]), torch.tensor([0, 1])
    return torch.ops.tbe.lookup_packed(buffers, tables, *batch, None, [], 0, [1, 4], torch.float32)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, -2, "has -2 rows"),
        (1, 0, "has dim 0"),
        (2, 6, "row type is 6"),
        (3, 3, "first weights have type 3"),
        (7, 232, "do not fit"),
        (7, -8, "do not fit"),
        (7, 4, "not aligned"),
        (8, 2**62, "do not fit"),
        (9, 248, "do not fit"),
        (10, 1, "has 1 ids"),
        (11, 240, "do not fit"),
    ],
)
def test_the_op_refuses_a_layer_that_is_outside_its_buffer(column, value, message):
    columns = [2, 4, 3, -1, 0, 0, 0, 0, 2, 64, 2, 128]
    assert not call_op(columns).any()
    columns[column] = value
    with pytest.raises(ValueError, match=message):
        call_op(columns)
