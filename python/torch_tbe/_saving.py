"""The state dict of tables in flat buffers."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _pinned, _state_dict
from ._storage import TableStorage


class SavedTables(TableStorage):
    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        self._raise_late_error()
        self._settle_buffers()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Of a CUDA tensor, torch.save would first copy all, and torch.load would put it on the GPU.
        for name, buffer in [] if keep_vars else self._plain_buffers().items():
            entry = _pinned.host_view(buffer.detach())
            destination[prefix + name] = self._watched(name, entry)
        if not keep_vars:  # A checkpoint fills it in place, before loading has chosen the rate.
            destination[prefix + "learning_rate_tensor"] = self.learning_rate_tensor.clone()
        if not self._is_fused:
            destination.pop(prefix + "placeholder_autograd_tensor", None)
        for name in _state_dict.HEADER:
            destination[prefix + name] = getattr(self, name)

    # The header's entries are attributes, as torch.distributed.checkpoint expects of every key.
    @property
    def _format_version(self) -> Tensor:
        return torch.tensor([_state_dict.FORMAT_VERSION], device="cpu")

    @property
    def _table_specs(self) -> Tensor:
        return _state_dict.encode_specs(self.embedding_specs, self.table_names)

    @property
    def _optimizer_name(self) -> Tensor:
        return _state_dict.encode_text(f"{self._config.type.value} {self._starting_rate!r}")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if not entries:
            missing_keys += self.state_dict(prefix=prefix)
            return
        try:
            saved = _state_dict.read(entries, self._expectation())
            if self.current_device.type == "meta":
                if not local_metadata.get("assign_to_params_buffers"):
                    raise ValueError("the module is on meta: use to_empty() first, or assign=True")
                self.to_empty(device=entries["iter"].device if "iter" in entries else saved.device)
        except ValueError as error:
            error_msgs.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")
            return
        self._load(saved)

        # Torch loads what a subclass has added, and reports the keys that are left.
        rest = nn.Module()
        rest._parameters |= {k: v for k, v in self._parameters.items() if k not in self._own_names}
        rest._buffers |= {k: v for k, v in self._buffers.items() if k not in self._own_names}
        rest._modules |= self._modules
        rest._non_persistent_buffers_set |= self._non_persistent_buffers_set
        others = {prefix + key: entries[key] for key in saved.unexpected_keys}
        extra_key = prefix + "_extra_state"
        has_extra = type(self).set_extra_state is not nn.Module.set_extra_state
        if has_extra:
            others.pop(extra_key, None)
        rest._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._parameters |= rest._parameters
        self._buffers |= rest._buffers
        if has_extra and extra_key in state_dict:
            self.set_extra_state(state_dict[extra_key])
        elif has_extra:
            missing_keys.append(extra_key)

    def _expectation(self) -> _state_dict.Expectation:
        return _state_dict.Expectation(
            self.embedding_specs,
            self.table_names,
            self.feature_table_map,
            self._config.type.value,
            self._quantities,
            self._label,
            {*self._parameters, *self._buffers, *self._modules} - self._own_names,
        )

    @torch.no_grad()
    def _load(self, saved: _state_dict.Saved) -> None:
        for quantity in self._quantities:
            for view, source in zip(self._views(quantity), saved.views[quantity.name], strict=True):
                view.copy_(source)
        self.iter.fill_(saved.step)
        if saved.learning_rate is not None:
            self._resume_learning_rate(saved.learning_rate, saved.starting_rate)
        if saved.seed is not None:
            self.seed.fill_(saved.seed)
        self._stop_decay(self.frozen_tables)
