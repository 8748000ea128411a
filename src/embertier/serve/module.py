"""A user's own module, from `--module`: built once, then moved from checkpoint to checkpoint."""

import importlib
import inspect
import logging
import sys
import traceback
from pathlib import Path

import torch

from embertier import nn
from embertier.api.store import Store
from embertier.errors import BadValueError
from embertier.nn.checkpoint import last_names
from embertier.nn.packing import names_in

_log = logging.getLogger("embertier")


def _built(source: str, store: Store) -> torch.nn.Module:
    package, _, function = source.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = getattr(importlib.import_module(package), function)(store)
    except Exception as error:
        frames, top = traceback.walk_tb(error.__traceback__), package.partition(".")[0]
        lines = [
            f", at line {line} of {frame.f_code.co_filename}"
            for frame, line in frames
            if frame.f_globals.get("__name__", "").partition(".")[0] == top
        ]
        where = "".join(lines[-1:])
        raise BadValueError(f"--module {source}: {type(error).__name__}: {error}{where}") from None
    if not isinstance(module, torch.nn.Module):
        raise BadValueError(f"--module {source} gave {type(module).__name__}, not a torch module")
    return module.eval()


class UserModule:
    """Without `strict`, as on a replica, the rows may be ahead of the dense weights."""

    def __init__(self, source: str, store: Store, strict: bool) -> None:
        torch.set_num_threads(store._backend.status.options.threads)
        self._store, self._strict, self.module = store, strict, _built(source, store)
        forward = inspect.signature(getattr(self.module, "_orig_mod", self.module).forward)
        named = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        given = [part for part in forward.parameters.values() if part.kind in named]
        self.arguments = {part.name: part.default is not part.empty for part in given}  # optional?
        if not given:
            raise BadValueError(f"--module {source}: its forward() has no named argument")
        weights = [weight for weight in self.module.parameters() if weight.numel()]
        self.device = weights[0].device if weights else torch.device("cpu")
        self.widest = max((store[table].dim for table in store), default=0)
        if last_names(self.module):  # it has loaded itself
            return
        if names := self._names():
            nn.load(store, self.module, strict=strict, name=names[0])
        elif weights:
            _log.warning("%s has no checkpoint yet, so the module is served as built", store.path)

    def _names(self) -> list[str | None]:
        """The one of its checkpoint, if the store has any."""
        names = last_names(self.module) or names_in(self._store._backend.status.newest())
        if len(names) > 1 and None not in names:
            raise BadValueError(
                f"{self._store.path} has the models {names}; let the function of --module call "
                "nn.load(store, module, name=...)"
            )
        return [None] if None in names else names

    def refresh(self) -> None:
        """No request runs meanwhile. If this raises, nothing has changed."""
        if not (names := self._names()):
            # The first checkpoint may come at this very moment.
            if self._store._backend.refresh_if(lambda version: not names_in(version)):
                return
            names = self._names()
        nn.refresh(self._store, self.module, name=names[0], strict=self._strict)
