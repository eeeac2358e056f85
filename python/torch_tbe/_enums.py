"""Enums with FBGEMM's names and values. Members that are not supported are refused when used."""

import enum
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import torch

if TYPE_CHECKING:
    from ._split_state import SplitState


def _is_of_kind(value: object, kind: type[enum.Enum]) -> bool:
    """Of ``kind``, or of FBGEMM's enum of that name. Its OptimType is an alias of EmbOptimType."""
    return isinstance(value, enum.Enum) and type(value).__name__.endswith(kind.__name__)


class _EqualToFbgemms(enum.Enum):
    """An IntEnum needs no help with that."""

    def __eq__(self, other: Any) -> bool:
        return self is other or (_is_of_kind(other, type(self)) and other.name == self.name)

    def __hash__(self) -> int:
        return hash(self._name_)


class EmbeddingLocation(enum.IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(enum.IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2


class PoolingMode(enum.IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2


class BoundsCheckMode(enum.IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6
    RAISE = 7  # not in FBGEMM


class WeightDecayMode(enum.IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CacheAlgorithm(_EqualToFbgemms):
    LRU = 0
    LFU = 1


class OptimType(_EqualToFbgemms):
    EXACT_SGD = "exact_sgd"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    ADAM = "adam"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    LAMB = "lamb"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    LARS_SGD = "lars_sgd"
    FTRL = "ftrl"
    NONE = "none"
    # No update rule has these names.
    SGD = "sgd"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"

    def __str__(self) -> str:
        return self.value

    # With weight_decay_mode DECOUPLE_GLOBAL, the states of these four end with prev_iter.

    def state_names(self, *, weight_decay_mode: object = WeightDecayMode.NONE) -> list[str]:
        """In the order of ``split_optimizer_states()``."""
        return list(self.state_size_table(1, weight_decay_mode=weight_decay_mode))

    def state_size_table(
        self, D: int, *, weight_decay_mode: object = WeightDecayMode.NONE
    ) -> dict[str, int]:
        """The elements of each state in a row of dim ``D``."""
        from . import _declarations

        return _declarations.sizes(_declarations.states(self, None, weight_decay_mode), D)

    def byte_offsets_along_row(
        self,
        D: int,
        weights_precision: "SparseType | torch.dtype",
        optimizer_state_dtypes: Mapping[str, object] | None = None,
        *,
        weight_decay_mode: object = WeightDecayMode.NONE,
    ) -> dict[str, tuple[int, int]]:
        """Where each state starts and ends in a stored row."""
        from . import _declarations

        states = _declarations.states(self, optimizer_state_dtypes, weight_decay_mode)
        return _declarations.byte_offsets(states, D, weights_precision)

    def ssd_state_splits(
        self,
        embedding_specs: Sequence[Sequence[int]],
        optimizer_state_dtypes: Mapping[str, object] | None = None,
        enable_optimizer_offloading: bool = False,
        *,
        weight_decay_mode: object = WeightDecayMode.NONE,
    ) -> list[tuple["SplitState", str, torch.dtype]]:
        """Each state as one flat buffer, which has no size if the states lie in the rows."""
        from . import _declarations

        states = _declarations.states(self, optimizer_state_dtypes, weight_decay_mode)
        return _declarations.splits(states, embedding_specs, enable_optimizer_offloading)


class SparseType(_EqualToFbgemms):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    # Quantised types, which cannot be trained here.
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    MX4 = "mx4"

    def __str__(self) -> str:
        return self.value

    def as_dtype(self) -> torch.dtype:
        return float_dtype(self, "the type")

    @staticmethod
    def from_dtype(dtype: torch.dtype) -> "SparseType":
        return SPARSE_TYPES[float_dtype(dtype, "the dtype")]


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
    if not isinstance(value, torch.dtype):
        value = as_member(SparseType, value, argument)
    for dtype, sparse_type in SPARSE_TYPES.items():
        if value in (dtype, sparse_type):
            return dtype
    raise ValueError(f"{argument} is {value}; allowed are FP32, FP16 and BF16")
