"""The trained models that a store's version has, loaded while requests go on."""

import ctypes
import gc
import importlib
import importlib.util
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embertier.api.store import Store
from embertier.formats.names import CLICK_MODEL, WEIGHTS
from embertier.recommender.stored import META_KEY, Recommender

if TYPE_CHECKING:
    from embertier.models.click_model import ClickModel
    from embertier.serve.module import UserModule

_log = logging.getLogger("embertier")


def _import_with_torch(name: str) -> None:
    """A plain import holds the GIL for half a second, while PyTorch's libraries set themselves up.

    A call through ctypes does not, so they are opened that way first. If that fails, it is left to
    the import.
    """
    if "torch" not in sys.modules and (spec := importlib.util.find_spec("torch")) and spec.origin:
        folder, dlopen = Path(spec.origin).with_name("lib"), ctypes.CDLL(None).dlopen
        dlopen.restype = ctypes.c_void_p
        if dlopen(bytes(folder / "libtorch_global_deps.so"), os.RTLD_NOW | os.RTLD_GLOBAL):
            dlopen(bytes(folder / "libtorch.so"), os.RTLD_NOW)
        gc.disable()  # each pass over the new objects would stop all threads too
        try:
            importlib.import_module(name)
        finally:
            gc.freeze()
            gc.enable()
    importlib.import_module(name)  # which says what to install, if need be


class Trained:
    def __init__(self, name: str, store: Store) -> None:
        self._name, self._store = name, store
        self.click_model: ClickModel | None = None
        self.recommender: Recommender | None = None
        self.module: UserModule | None = None
        self._loaded: dict[str, Any] = {}

    def build(self, source: str, strict: bool) -> None:
        _import_with_torch("embertier.nn")
        from embertier.serve.module import UserModule

        self.module = UserModule(source, self._store, strict)

    def load(self) -> None:
        """Those that have changed. No request uses them meanwhile."""
        version = self._store._backend.status.version
        if not isinstance(run := version.meta.get(META_KEY), dict):
            self.recommender = self._loaded[META_KEY] = None
        # While it trains on, the last whole model's users stay in use.
        elif run.get("ready") and self._loaded.get(META_KEY) != version.files:
            self.recommender = Recommender(self._store, self.recommender)
            self._loaded[META_KEY] = version.files
        blob = version.files.get(WEIGHTS) if CLICK_MODEL in version.meta else None
        if self._loaded.get(WEIGHTS) != blob:
            try:
                self.click_model = self._click_model() if blob else None
            except BaseException:
                self.click_model = self._loaded[WEIGHTS] = None  # they go with other rows
                raise
            self._loaded[WEIGHTS] = blob

    def _click_model(self) -> "ClickModel | None":
        if not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
            _log.warning("%s has a click model, which needs PyTorch to be served", self._name)
            return None
        _import_with_torch("embertier.models.click_model")
        from embertier import nn
        from embertier.models.click_model import ClickModel

        model = ClickModel.described_in(self._store)
        nn.load(self._store, model, strict=False)  # a replica's rows may be ahead of the weights
        return model.eval()
