"""One version of served tables, as lookups read it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .. import _ops
from .._config import checks
from .._config.enums import WARNING_MODES
from .._torch_internals import static_integers, with_python_warnings
from ._image import DamagedFileError, Header, Image
from ._layers import contents_of, read_rows
from ._writer import Contents, write_image


class Snapshot:
    """It never changes. A lookup reads only one, and so never a mixture of two versions."""

    def __init__(
        self, images: Sequence[Image], device: torch.device, earlier: "Snapshot | None" = None
    ) -> None:
        """What an ``earlier`` one has on the same device is not copied again."""
        self.images, self.device = list(images), device
        self.schema, self.version, _ = images[-1].header
        self._is_on_gpu = device.type == "cuda"
        self._is_captured = False
        if _ops.runs_cuda_source(torch.empty(0, device=device)):
            self.verify()  # its kernels check no block
        copies = {} if earlier is None else dict(zip(earlier.images, earlier.buffers, strict=True))
        with torch.inference_mode(False):
            self.buffers: list[Tensor] = [copies.get(i, i.data).to(device) for i in images]
            self.tables = static_integers(
                [
                    [*served.columns(), *(n for image in images for n in image.places[table])]
                    for table, served in enumerate(self.schema.tables)
                ]
            )

    def verify(self) -> None:
        self.images[0].verify()  # Changes are checked as they are applied.

    def keep_for_stream(self) -> None:
        """Or a GPU's memory could be reused while it is read, once changes have replaced it."""
        for buffer in self.buffers if self._is_on_gpu else []:
            buffer.record_stream(torch.cuda.current_stream(self.device))
            self._is_captured |= torch.cuda.is_current_stream_capturing()

    def require_replaceable(self) -> None:
        if self._is_captured:
            raise ValueError(
                "a CUDA graph has captured these served tables, and would go on reading their "
                "present rows; load another copy"
            )

    def look_up(
        self,
        feature_tables: Tensor,
        batch: _ops.Batch,
        output_dtype: torch.dtype,
        bounds_check_mode: int,
        bounds_check_warning: Tensor,
    ) -> Tensor:
        if self._is_on_gpu:
            self.keep_for_stream()
        call = partial(
            _ops.lookup_packed,
            self.buffers,
            _ops.TableLayout(self.tables, feature_tables),
            batch,
            output_dtype=output_dtype,
            bounds_check_mode=bounds_check_mode,
            bounds_check_warning=bounds_check_warning,
            checked_blocks=self.images[0].checked_blocks,
        )
        try:
            return with_python_warnings(call) if bounds_check_mode in WARNING_MODES else call()
        except ValueError as error:
            if str(error).startswith("the file is damaged"):
                raise DamagedFileError(f"{self.images[0].name}: {error}") from None
            checks.name_tables_in(error, self.schema.label)
            raise

    def contents(self, table: int) -> Contents:
        self.images[0].verify_ids(table)
        return contents_of(self.images, table)

    def read(self, table: int, ids: Tensor) -> Tensor:
        """The packed rows of ids that have one, on the host."""
        self.verify()
        return read_rows(self.images, table, ids)

    def write(self, header: Header, path: str | None) -> Tensor | None:
        """As one image, with the changes folded in."""
        contents = [self.contents(table) for table in range(len(self.schema.tables))]
        return write_image(header, contents, self.read, path)
