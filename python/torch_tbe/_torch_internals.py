"""Every use of a private name of torch, with the reason for it.

A new release of torch may change any of these, so this is the file to check against one.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The compiler. Its public functions import all of it, which takes seconds.


def uncompiled(function: _Function) -> _Function:
    """Like ``torch.compiler.disable``: a graph breaks at a call, and nothing in it is compiled.

    The result is in a reference cycle, so this is not for a closure that holds tables.
    """
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    return cast(_Function, call)


def never_compile(function: _Function) -> _Function:
    """Keeps the compiler from starting on this function or those it calls, at no cost per call.

    Where the compiler gives up on a function, as it does after too many recompilations, it still
    tries each function that this one calls. It can still trace into this one from a caller.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def runs_while_tracing(function: _Function) -> _Function:
    """Like ``torch.compiler.assume_constant_result``: the compiler calls it, untraced."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def static_integers(values: Sequence[Any] | Tensor) -> Tensor:
    """An int64 tensor on the host, whose shape the compiler will not tie to that of a batch."""
    tensor = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    vars(tensor)["_dynamo_static_indices"] = set(range(tensor.dim()))  # what mark_static does
    return tensor


def is_exporting() -> bool:
    """In torch 2.11, ``torch.compiler.is_exporting()`` is true under ``torch.compile`` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_autograd_compiled() -> bool:
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return compiler is not None and bool(compiler.in_compiled_autograd_region)


def module_inside_compiled(module: nn.Module) -> nn.Module | None:
    """The module that ``torch.compile`` was given, if ``module`` is what it returned."""
    return module._modules.get("_orig_mod")


# The autograd engine. A fused update waits for the end of a backward pass, and happens only if
# the pass trains the tables. Torch has no public way to ask either.

queue_callback = torch.autograd.Variable._execution_engine.queue_callback
current_backward_pass = torch._C._current_graph_task_id  # -1 outside one
current_autograd_node = torch._C._current_autograd_node
will_execute_node = torch._C._will_engine_execute_node
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def hooks_after_accumulation(parameter: Tensor) -> Collection[Any]:
    """Torch can add such a hook, but not say whether it is there already."""
    return (parameter._post_accumulate_grad_hooks or {}).values()


class _WithWarnings(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[[], Tensor]) -> Tensor:
        return call()


def with_python_warnings(call: Callable[[], Tensor]) -> Tensor:
    """The warning of an op goes to stderr, except inside certain calls of torch, such as this."""
    if torch._C._are_functorch_transforms_active():  # which refuse such a function
        return call()
    output: Tensor = _WithWarnings.apply(call)
    return output


# Short cuts past Python code of torch that would show in the time of a small step.

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
profiler_label = torch._C._profiler._RecordFunctionFast  # as torch.profiler.record_function


def without_python_wrapper(op: Any) -> Callable[..., Any]:
    """The same op, for callers that the compiler never traces."""
    return cast(Callable[..., Any], op._op)


def jagged_parts(value: Any) -> tuple[Tensor, Tensor] | None:
    """The values and offsets of a nested tensor that is ragged bags and nothing else.

    Each public attribute of one takes some microseconds, and ``values()`` is needed only for a
    gradient or by the compiler.
    """
    if torch.compiler.is_compiling():
        is_bags = value.layout == torch.jagged and value.dim() == 2 and value.lengths() is None
        return (value.values(), value.offsets()) if is_bags else None
    values = getattr(value, "_values", None)
    if not isinstance(values, Tensor) or values.dim() != 1 or value._lengths is not None:
        return None
    return value.values() if values.is_floating_point() else values, value._offsets


def argument_names(op: Any) -> list[str]:
    """An op's schema has no public name."""
    return [argument.name for argument in op._schema.arguments]


# Tensors.


def copy_when_written(values: Tensor) -> Tensor:
    """A copy that is made only once either side is written. It may never be needed."""
    if values.untyped_storage().resizable():  # or NumPy shares its memory, and could write unseen
        with contextlib.suppress(RuntimeError):  # its memory is not from torch's allocator
            return torch._lazy_clone(values)
    return values.clone()


def write_count(tensor: Tensor) -> int:
    """Changes with every write, and so tells whether to read a GPU's tensor again."""
    return 0 if tensor.is_inference() else tensor._version


# The tools for subclasses of Tensor, which torch's documentation shows under these names.
TensorMeta = torch._C._TensorMeta
make_subclass = Tensor._make_subclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl

# What gradient clipping and GradScaler call on gradients. Our gradients' classes intercept them.
foreach_norm = torch._foreach_norm
foreach_in_place = torch._foreach_mul_, torch._foreach_clamp_min_, torch._foreach_clamp_max_
unscale_and_check = torch._amp_foreach_non_finite_check_and_unscale_


# Sparse tensors. The public accessors refuse one that is not marked as coalesced.


def sparse_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a tensor with one sparse dimension."""
    return sparse._indices()[0], sparse._values()


def mark_coalesced(sparse: Tensor) -> Tensor:
    return sparse._coalesced_(True)


def sparse_matrix(
    rows: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool = True
) -> Tensor:
    """In torch 2.11, ``torch.sparse_coo_tensor`` warns of skipped checks even when told to skip."""
    matrix: Tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        1,
        1,
        shape,
        rows,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=is_coalesced,
    )
    return matrix


def is_sharded_tensor(value: object) -> bool:
    """TorchRec's state dicts hold this class, which has no public name."""
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor  # slow to import

    return isinstance(value, ShardedTensor)


def place_in_checkpoint(file: str, offset: int, length: int) -> Any:
    """What the index of ``torch.distributed.checkpoint`` has for each part."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # slow to import

    return _StorageInfo(file, offset, length)


# Modules.


def tensor_names(module: nn.Module) -> list[str]:
    """Of its own parameters and buffers. The public iterators leave out unset and tied ones."""
    return [*module._parameters, *module._buffers]


def parameters_reduced_by(wrapper: nn.parallel.DistributedDataParallel) -> list[nn.Parameter]:
    """As DDP has listed them, while it is still being made."""
    return [each for each in wrapper._module_parameters if each.requires_grad]


def load_all_but(
    module: nn.Module, names: Collection[str], state_dict: Any, prefix: str, *rest: Any
) -> None:
    """Torch's ``_load_from_state_dict``, without the hooks and the tensors of these names.

    Torch cannot be told to leave some out, so it is given a module that has only the others.
    """
    others = nn.Module()
    others._parameters |= {k: v for k, v in module._parameters.items() if k not in names}
    others._buffers |= {k: v for k, v in module._buffers.items() if k not in names}
    others._modules |= module._modules
    others._non_persistent_buffers_set |= module._non_persistent_buffers_set
    others._load_from_state_dict(state_dict, prefix, *rest)
    module._parameters |= others._parameters
    module._buffers |= others._buffers
