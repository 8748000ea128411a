"""How kernels are compiled: once per machine, with no GIL and no allocation."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.compiler_lock import global_compiler_lock

from embertier.kernels.layout import DTYPES

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile a function that Python calls."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        compiled.enable_caching()
    return cast(F, compiled)


def kernel_per_dtype(make: Callable[[int], F]) -> list[F]:
    """A kernel for each dtype of rows, compiled when it is first used."""
    functions = [make(dtype) for dtype in range(len(DTYPES))]
    for name, function in zip(DTYPES, functions, strict=True):
        # Numba names cache files after this, and two processes that share one can mix them up.
        function.__qualname__ = f"{make.__name__}_{name}"
    return [kernel(function) for function in functions]


def inline(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def outline(function: F) -> F:
    """Like `inline`, for a loop that is better off with the registers to itself."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def is_compiling() -> bool:
    """Whether this thread holds the lock that any other needs to load a kernel."""
    return bool(global_compiler_lock.is_locked())


# A child forked while another thread loads a kernel would wait for this lock for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)
