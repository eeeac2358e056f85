"""What a sharded lookup returns, if not a tensor."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._config.table import Feature
from ..._interop.embeddings import Embeddings as Embeddings
from ..._interop.features import Ids, split_output
from ..._torch_internals import uncompiled

Output = Tensor | Embeddings | dict[str, Tensor]


def by_name(
    output: Tensor | Embeddings, features: Sequence[tuple[Feature, Ids]]
) -> dict[str, Tensor]:
    """``output`` is that of a batch with variable sizes, in which only these features have bags."""
    flat, sequences = output if isinstance(output, Embeddings) else (output, {})
    pooled = [(feature, ids) for feature, ids in features if feature.name not in sequences]
    rows = sequences | split_output(flat, pooled)
    return {each.name: ids.as_output(each, rows[each.name]) for each, ids in features}


class PendingEmbeddings:
    """An output that is still on its way, as a lookup with ``async_op=True`` returns it.

    Example:
        >>> from torch_tbe import pack_bags
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table
        >>> bags = ShardedEmbeddingBags([Table("user", 1000, 16)])
        >>> pending = bags(*pack_bags([[7, 42]]), async_op=True)
        >>> pending.wait().shape
        torch.Size([2, 16])
    """

    @uncompiled
    def __init__(self, finish: Callable[[], Output]) -> None:
        self._output: Callable[[], Output] | Output = finish
        self._has_backward = torch.is_grad_enabled()
        self._is_inference = torch.is_inference_mode_enabled()
        _unfinished.outputs.append(weakref.ref(self))

    @uncompiled
    def wait(self) -> Output:
        """The output, which is the same at every call. On a GPU, only the stream waits for it."""
        if callable(self._output):
            _finish_those_before(self)
            self.finish()
        assert not callable(self._output)
        return self._output

    def finish(self) -> None:
        """In the modes of its lookup. For this package's own use."""
        if callable(self._output):
            with (
                torch.inference_mode(self._is_inference),
                torch.set_grad_enabled(self._has_backward),
            ):
                self._output = self._output()


class _Unfinished(threading.local):
    def __init__(self) -> None:
        self.outputs: deque[weakref.ref[PendingEmbeddings]] = deque()


_unfinished = _Unfinished()


def _finish_those_before(last: PendingEmbeddings) -> None:
    """Finishes this thread's earlier outputs, in the order of their lookups.

    Autograd runs backwards in the reverse order of their creation, and each has a collective. So
    that order must not depend on when a rank chooses to wait.
    """
    outputs = _unfinished.outputs
    while outputs and outputs[0]() is not last:
        if (pending := outputs.popleft()()) is not None:
            pending.finish()
    if outputs:
        outputs.popleft()
