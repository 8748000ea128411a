"""Where compiled kernels are kept from one process to the next.

Numba's own choice passes over a folder that it cannot write to, such as that of an image, and
misses a change to a helper in another file.
"""

import logging
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, config
from numba.core.registry import cpu_target
from numba.misc.appdirs import user_cache_dir

_HERE = Path(__file__).parent
_SOURCES = _HERE.with_name("layout.py"), *sorted(_HERE.glob("*.py"))
_STAMP = f"{zlib.crc32(b''.join(source.read_bytes() for source in _SOURCES)):08x}"
_TARGET = numba.__version__, cpu_target.target_context.codegen().magic_tuple()
_CPU = f"{zlib.crc32(repr(_TARGET).encode()):08x}"

# Numba writes an index before the code that it names, so two versions must never share a file.
_IN_INSTALL = _HERE / "__pycache__" / f"embertier-{_STAMP}"
# A kernel is read from the first that has it, and written to the first that takes it.
FOLDERS = [_IN_INSTALL, Path(user_cache_dir("numba"), _IN_INSTALL.name)]
if config.CACHE_DIR:
    FOLDERS = [Path(config.CACHE_DIR, _IN_INSTALL.name)]
_CANNOT_SAVE = (
    f"kernels cannot be saved in {' or '.join(map(str, FOLDERS))}, so each process compiles them; "
    "name a folder that can be written to in NUMBA_CACHE_DIR"
)


def _cache_in(folder: Path) -> Any:
    class Locator:
        from_function = staticmethod(lambda *_: Locator)
        ensure_cache_path = staticmethod(lambda: None)
        get_cache_path = staticmethod(lambda: str(folder))
        get_source_stamp = staticmethod(lambda: _STAMP)
        get_disambiguator = staticmethod(lambda: _CPU)

    files = type("Files", (caching.CompileResultCacheImpl,), {"_locator_classes": [Locator]})
    return type("Cache", (caching.FunctionCache,), {"_impl_class": files})


_CACHES = list(map(_cache_in, FOLDERS))


@cache
def _remove_older_versions() -> None:
    for folder in set(_IN_INSTALL.parent.glob("embertier-*")) - {_IN_INSTALL}:
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _warn() -> None:
    logging.getLogger("embertier").warning(_CANNOT_SAVE)


class Saved(caching.NullCache):  # type: ignore[misc]
    """The machine code of one kernel. If that is damaged, it is compiled and saved again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.folder: Path | None = None  # that has it, once it is loaded

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder, kind in zip(FOLDERS, _CACHES, strict=True):
            with suppress(Exception):
                if compiled := kind(self._function).load_overload(signature, context):
                    self.folder = folder
                    return compiled
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self.folder:
            return  # this is a second signature, which would replace the first
        for folder, kind in zip(FOLDERS, _CACHES, strict=True):
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                (files := kind(self._function)).flush()  # or it would read the old index
                files.save_overload(signature, compiled)
                self.folder = folder
                if folder == _IN_INSTALL:
                    _remove_older_versions()
                return
        _warn()
