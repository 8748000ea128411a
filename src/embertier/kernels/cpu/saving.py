"""Where compiled kernels are kept from one process to the next.

Numba's own choice passes over a folder that it cannot write to, such as that of an image, and
misses a change to a helper in another file.
"""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core import caching, config
from numba.core.registry import cpu_target
from numba.misc.appdirs import user_cache_dir

_HERE = Path(__file__).parent
_SOURCES = _HERE.with_name("layout.py"), *sorted(_HERE.glob("*.py"))
_STAMP = f"{zlib.crc32(b''.join(source.read_bytes() for source in _SOURCES)):08x}"
_CPU = f"{zlib.crc32(repr(cpu_target.target_context.codegen().magic_tuple()).encode()):08x}"

# A kernel is read from the first that has it, and written to the first that takes it.
FOLDERS = [_HERE / "__pycache__", Path(user_cache_dir("numba"), f"embertier-{_STAMP}")]
if config.CACHE_DIR:
    FOLDERS = [Path(config.CACHE_DIR, f"embertier-{_STAMP}")]


def _cache_in(folder: Path) -> Any:
    class Locator:
        from_function = staticmethod(lambda *_: Locator)
        ensure_cache_path = staticmethod(lambda: os.makedirs(folder, exist_ok=True))  # noqa: PTH103
        get_cache_path = staticmethod(lambda: str(folder))
        get_source_stamp = staticmethod(lambda: _STAMP)
        get_disambiguator = staticmethod(lambda: _CPU)

    files = type("Files", (caching.CompileResultCacheImpl,), {"_locator_classes": [Locator]})
    return type("Cache", (caching.FunctionCache,), {"_impl_class": files})


_CACHES = list(map(_cache_in, FOLDERS))


class Saved(caching.NullCache):  # type: ignore[misc]
    """The machine code of one kernel. With no folder to write to, each process compiles it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.folder: Path | None = None  # that has it, once it is loaded

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder, cache in zip(FOLDERS, _CACHES, strict=True):
            with suppress(OSError):
                if compiled := cache(self._function).load_overload(signature, context):
                    self.folder = folder
                    return compiled
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        for folder, cache in zip(FOLDERS, _CACHES, strict=True):
            with suppress(OSError):
                cache(self._function).save_overload(signature, compiled)
                self.folder = folder
                return
