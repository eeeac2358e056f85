"""Enums with FBGEMM's names and values. Members that are not supported are refused when used."""

import enum
from numbers import Integral
from typing import Any, TypeVar

import torch


def _is_of_kind(value: object, kind: type[enum.Enum]) -> bool:
    """Of ``kind``, or of FBGEMM's enum of that name. Its OptimType is an alias of EmbOptimType."""
    return isinstance(value, enum.Enum) and type(value).__name__.endswith(kind.__name__)


class EqualToFbgemms(enum.Enum):
    """Its members equal those of the same name in FBGEMM's enum, as an IntEnum's do by value."""

    def __eq__(self, other: Any) -> bool:
        return self is other or (_is_of_kind(other, type(self)) and other.name == self.name)

    def __hash__(self) -> int:
        return hash(self._name_)


class EmbeddingLocation(enum.IntEnum):
    """Where a table's rows lie: the third field of an entry of ``embedding_specs``.

    ``DEVICE`` is the module's device, and ``HOST`` the same for a module on the CPU. ``MANAGED``
    is host memory that a GPU reads directly; ``MANAGED_CACHING`` adds a row cache on the device.
    ``MTIA`` is refused.

    Example:
        >>> from torch_tbe import ComputeDevice, EmbeddingLocation, TableBatchedEmbeddingBags
        >>> spec = (1000, 16, EmbeddingLocation.MANAGED_CACHING, ComputeDevice.CPU)
        >>> TableBatchedEmbeddingBags([spec]).weights_uvm.shape
        torch.Size([16000])
    """

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(enum.IntEnum):
    """Which kernels serve a table: the fourth field of an entry of ``embedding_specs``.

    All tables of a module have the same. ``MTIA`` is refused.

    Example:
        >>> from torch_tbe import TableBatchedEmbeddingBags
        >>> TableBatchedEmbeddingBags([(1000, 16)], device="cpu").embedding_specs[0][3]
        <ComputeDevice.CPU: 0>
    """

    CPU = 0
    CUDA = 1
    MTIA = 2


class PoolingMode(enum.IntEnum):
    """What a bag gives: the ``SUM`` of its rows, their ``MEAN`` or, with ``NONE``, each row.

    Example:
        >>> from torch_tbe import PoolingMode, TableBatchedEmbeddingBags, pack_bags
        >>> tbe = TableBatchedEmbeddingBags([(1000, 16)], pooling_mode=PoolingMode.NONE)
        >>> tbe(*pack_bags([[[3, 11, 5], [8]]])).shape  # a row for each id
        torch.Size([4, 16])
    """

    SUM = 0
    MEAN = 1
    NONE = 2


class BoundsCheckMode(enum.IntEnum):
    """What an index outside its table, or an offset out of order, does.

    ``RAISE`` and ``FATAL`` raise before anything changes; on CUDA, ``RAISE`` does so at a later
    call and does not wait for the device. ``WARNING`` reads row 0 instead, warns once and counts.
    ``IGNORE`` does the same in silence, and ``NONE`` promises only that no other memory is
    touched. The ``V2_`` modes are other names for these.

    Example:
        >>> from torch_tbe import BoundsCheckMode, TableBatchedEmbeddingBags, pack_bags
        >>> tbe = TableBatchedEmbeddingBags([(10, 4)], bounds_check_mode=BoundsCheckMode.IGNORE)
        >>> tbe(*pack_bags([[99]])).shape
        torch.Size([1, 4])
    """

    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6
    RAISE = 7  # not in FBGEMM


class WeightDecayMode(enum.IntEnum):
    """How ``weight_decay`` is applied.

    ``L2`` adds it to the gradient, and ``DECOUPLE`` shrinks the row. ``DECOUPLE_GLOBAL`` also
    makes up for the steps in which a row was not read. ``COUNTER`` and ``COWCLIP`` are refused.

    Example:
        >>> from torch_tbe import TableBatchedEmbeddingBags, WeightDecayMode
        >>> tbe = TableBatchedEmbeddingBags(
        ...     [(10, 4)], weight_decay=0.01, weight_decay_mode=WeightDecayMode.L2
        ... )
    """

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CacheAlgorithm(EqualToFbgemms):
    """Which rows leave a full cache: those used least recently, or least often.

    Example:
        >>> from torch_tbe import CacheAlgorithm
        >>> from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags
        >>> tbe = SSDTableBatchedEmbeddingBags(
        ...     [(1000, 16)], backend_type=BackendType.DRAM, cache_algorithm=CacheAlgorithm.LFU
        ... )
    """

    LRU = 0
    LFU = 1


class BackendType(enum.IntEnum):
    """Where stored tables lie: in RocksDB on ``SSD``, or in a hash table in ``DRAM``.

    ``PS`` and ``DRAM_SSD`` are refused.

    Example:
        >>> from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags
        >>> tbe = SSDTableBatchedEmbeddingBags([(2**63 - 1, 16)], backend_type=BackendType.DRAM)
    """

    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3


class SparseType(EqualToFbgemms):
    """The precision of weights, states or output. A ``torch.dtype`` is accepted in its place.

    Tables train in ``FP32``, ``FP16`` and ``BF16``. The quantised types are refused.

    Example:
        >>> from torch_tbe import SparseType
        >>> SparseType.BF16.as_dtype()
        torch.bfloat16
    """

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    MX4 = "mx4"

    def __str__(self) -> str:
        return self.value

    def as_dtype(self) -> torch.dtype:
        """The same type as torch names it."""
        return float_dtype(self, "the type")

    @staticmethod
    def from_dtype(dtype: torch.dtype) -> "SparseType":
        """The member for a type of torch.

        Args:
            dtype: ``torch.float32``, ``torch.float16`` or ``torch.bfloat16``.
        """
        return SPARSE_TYPES[float_dtype(dtype, "the dtype")]


WARNING_MODES = {BoundsCheckMode.WARNING.value, BoundsCheckMode.V2_WARNING.value}

SPARSE_TYPES = {
    torch.float32: SparseType.FP32,
    torch.float16: SparseType.FP16,
    torch.bfloat16: SparseType.BF16,
}

_Enum = TypeVar("_Enum", bound=enum.Enum)


def as_member(kind: type[_Enum], value: object, argument: str) -> _Enum:
    """Takes a member of ``kind``, a member of FBGEMM's enum of that name, or a member's value."""
    if isinstance(value, enum.Enum):
        if _is_of_kind(value, kind) and value.name in kind.__members__:
            return kind[value.name]
    elif isinstance(value, Integral | str) and not isinstance(value, bool):
        for member in kind:
            if member.value == value:
                return member
    allowed = ", ".join(kind.__members__)
    raise ValueError(f"{argument} is {value!r}; allowed is a {kind.__name__}: {allowed}")


def float_dtype(value: object, argument: str) -> torch.dtype:
    """The dtype that a SparseType or a dtype names, if tables can be trained in it."""
    if not isinstance(value, torch.dtype | None):
        value = as_member(SparseType, value, argument)
    for dtype, sparse_type in SPARSE_TYPES.items():
        if value in (dtype, sparse_type):
            return dtype
    raise ValueError(f"{argument} is {value}; allowed are FP32, FP16 and BF16")
