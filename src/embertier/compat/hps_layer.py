"""HPS's lookup as a torch module."""

import os
import weakref
from pathlib import Path
from typing import Any

import torch

from embertier.compat.hps_models import HPS
from embertier.errors import BadValueError

_open: weakref.WeakValueDictionary[tuple[Path, str], HPS] = weakref.WeakValueDictionary()


class LookupLayer(torch.nn.Module):
    """From keys [batch, n] to rows [batch, n, emb_vec_size], on the keys' device.

    `options` are those of `HPS`. Layers with the same config and options share its caches.
    """

    def __init__(
        self,
        ps_config_file: str | os.PathLike[str],
        model_name: str,
        table_id: int,
        emb_vec_size: int,
        **options: Any,
    ) -> None:
        super().__init__()
        self.ps_config_file, self.model_name = ps_config_file, model_name
        self.table_id, self.emb_vec_size = table_id, emb_vec_size
        name = Path(ps_config_file).resolve(), repr(sorted(options.items()))
        self._hps = _open[name] = _open.get(name) or HPS(ps_config_file, **options)
        self._table = self._hps._table(model_name, table_id)
        if emb_vec_size != self._table.dim:
            raise BadValueError(
                f"table {table_id} of {model_name!r} has dim {self._table.dim}, not {emb_vec_size}"
            )

    @torch.compiler.disable
    def forward(self, keys: torch.Tensor) -> Any:
        """The rows [B, Q, dim] of keys [B, Q]."""
        return self._table.lookup(keys)
