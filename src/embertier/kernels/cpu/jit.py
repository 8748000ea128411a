"""How kernels are compiled: once per machine, with no GIL and no allocation."""

import importlib
import os
import pkgutil
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin

import numba
import numpy as np
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from embertier.kernels.cpu.compiling import Pipeline, helper
from embertier.kernels.cpu.saving import Saved
from embertier.kernels.layout import DTYPES

F = TypeVar("F", bound=Callable[..., Any])

KERNELS: list[Any] = []  # of the modules that have been imported
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "pipeline_class": Pipeline}
_TRAINING = "gradients", "optimize", "rectify"  # modules that only a backward pass and a step need


def kernel(function: F, is_for_c: bool = False) -> F:
    """Compile a function that Python calls, when it is first used. `arrays` has its annotations."""
    KERNELS.append(compiled := numba.njit(no_cfunc_wrapper=not is_for_c, **_OPTIONS)(function))
    compiled._cache = Saved(function)
    return cast(F, compiled)


def c_kernel(function: Callable[..., None]) -> Callable[[], int]:
    """A kernel that C calls. The result gives its address."""
    compiled: Any = kernel(function, is_for_c=True)

    def address() -> int:
        compiled.compile(signature := declared(compiled))
        return int(numba.types.CompileResultWAP(compiled.overloads[signature]).address)

    return address


def kernel_per_dtype(make: Callable[[int], F], dtypes: int = len(DTYPES)) -> list[F]:
    """A kernel for each dtype of rows, or for the first few."""
    functions = [make(dtype) for dtype in range(dtypes)]
    for name, function in zip(DTYPES, functions, strict=False):
        # Numba names cache files after this, and two processes that share one can mix them up.
        function.__qualname__ = f"{make.__name__}_{name}"
    return [kernel(function) for function in functions]


def inline(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, helper(function, inlined=True))


def outline(function: F) -> F:
    """Like `inline`, for a function that is large, or better off with the registers to itself."""
    return cast(F, helper(function, inlined=False))


def _type_of(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        dtype, dimensions = annotation.__metadata__
        return numba.typeof(np.empty((2,) * dimensions, dtype))
    if get_origin(annotation) is tuple:
        return numba.types.Tuple(list(map(_type_of, get_args(annotation))))
    return numba.typeof(annotation())


def declared(kernel: Any) -> tuple[Any, ...]:
    """The types of a kernel's arguments."""
    return tuple(_type_of(p.annotation) for p in signature(kernel.py_func).parameters.values())


def all_kernels() -> list[Any]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return sorted(KERNELS, key=lambda kernel: (kernel.__module__, kernel.__qualname__))


def load(kernel: Any) -> Path | None:
    """Load it, or compile and save it. Gives the folder that has it."""
    kernel.compile(declared(kernel))
    return cast(Saved, kernel._cache).folder


def load_kernels(training: bool = True, backwards: bool = False) -> None:
    """Two processes that go in opposite ways share the compiling."""
    for kernel in all_kernels()[:: -1 if backwards else 1]:
        if training or not kernel.__module__.endswith(_TRAINING):
            load(kernel)


def when_compiling(tell: Callable[[], None]) -> None:
    """Call this as the first kernel begins to compile, if one ever does."""
    waiting = [tell]

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            while waiting:
                waiting.pop()()

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", Listener())


def is_compiling() -> bool:
    """Whether this thread holds the lock that any other needs to load a kernel."""
    return bool(global_compiler_lock.is_locked())


# A child forked while another thread loads a kernel would wait for this lock for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)
