"""Checks of the other things that users pass: rows, weights, buffers, names and metadata."""

import json
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from embertier.api.keys import is_tensor, on_host, plain
from embertier.errors import BadTypeError, BadValueError
from embertier.kernels.cpu.checks import first_not_finite
from embertier.kernels.layout import DTYPES, MAX_DIM, Array
from embertier.store.options import SnapshotOptions, whole_number
from embertier.store.system.locations import check_local
from embertier.store.tiers.column import TableInfo

Meta = dict[str, Any] | None  # None keeps that of the last commit
Files = Mapping[str, bytes | None]  # None removes one
MAX_NAME_LENGTH = 200
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_floats(values: Any, shape: tuple[int, ...], what: str) -> Array:
    """Finite float32 values of exactly this shape, flat."""
    if is_tensor(values):
        values = on_host(values)
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    if np.ma.is_masked(values):
        raise BadValueError(f"{what} must not hold nulls")
    try:
        array = np.asarray(values)
        if array.dtype == object:  # a pandas or Arrow column of lists
            array = np.array(array.tolist())
    except ValueError:
        raise BadValueError(f"{what} must have shape {shape}, but differ in length") from None
    except (RuntimeError, TypeError) as error:
        raise BadTypeError(f"{what} must be one array or tensor: {error}") from None
    if array.dtype.kind not in "fiu":
        raise BadTypeError(f"{what} must be real numbers with no nulls, not {array.dtype}")
    if array.shape != shape and not (array.shape == (0,) and 0 in shape):
        raise BadValueError(f"{what} must have shape {shape}, not {array.shape}")
    with np.errstate(over="ignore"):
        flat = plain(array, np.float32).reshape(-1)
    if (bad := first_not_finite(flat)) >= 0:
        place = [int(i) for i in np.unravel_index(bad, shape)]
        value = array.flat[bad]
        problem = "overflows float32" if np.isfinite(value) else "is not finite (NaN or infinity)"
        raise BadValueError(f"{what}{place} is {value}, which {problem}")
    return flat


def check_out(out: Any, shape: tuple[int, ...]) -> None:
    if is_tensor(out):
        usable = str(out.dtype) == "torch.float32" and out.is_contiguous() and not out.requires_grad
    elif isinstance(out, np.ndarray):
        usable = out.dtype == np.float32 and out.flags.carray
    else:
        raise BadTypeError(f"out must be a NumPy array or a tensor, not {type(out).__name__}")
    if not usable or tuple(out.shape) != shape:
        raise BadValueError(
            f"out must be float32, contiguous, writable and of shape {shape}; "
            f"it is {out.dtype} of shape {tuple(out.shape)}"
        )


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"a store's path must be a string or a Path, not {path!r}")
    if path == "" or "\0" in os.fsdecode(path):
        raise BadValueError(f"{path!r} is not a path")
    check_local(path)
    return Path(path).expanduser()


def as_snapshot_options(
    optimizer_state: object, copy: object, tags: object, replace: object, grace: object
) -> SnapshotOptions:
    seconds = real_number(grace, "grace", 0, 1e9)
    return SnapshotOptions(bool(optimizer_state), bool(copy), bool(tags), bool(replace), seconds)


def check_name(name: object, what: str) -> None:
    """Names never become paths here, but they do in URLs, topics and users' scripts."""
    if not isinstance(name, str):
        raise BadTypeError(f"a {what} name must be a string, not {name!r}")
    if (
        not 0 < len(name) <= MAX_NAME_LENGTH
        or not name.isprintable()
        or name != name.strip()
        or name.startswith(".")
        or {"/", "\\"} & set(name)
    ):
        raise BadValueError(
            f"{name!r:.60} is not a valid {what} name: use 1 to {MAX_NAME_LENGTH} printable "
            "characters, with no slash, no leading dot and no space at either end"
        )


def as_dtype(dtype: object) -> str:
    """A dtype's name, also from a NumPy or torch dtype."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise BadValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return name


def as_default(default: object) -> float:
    if not isinstance(default, Real):
        raise BadTypeError(f"default must be one number, not {default!r}")
    if not -_FLOAT32_MAX <= default <= _FLOAT32_MAX:  # type: ignore[operator]
        raise BadValueError(f"default must be a finite float32, not {default}")
    return float(default)


def real_number(value: object, name: str, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise BadTypeError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= most:
        raise BadValueError(f"{name} must be from {least:.10g} to {most:.10g}, not {value}")
    return float(value)


def is_mean(mode: object) -> bool:
    if mode not in ("sum", "mean"):
        raise BadValueError(f'mode must be "sum" or "mean", not {mode!r}')
    return mode == "mean"


def as_meta(meta: object) -> Meta:
    """A copy, as it will read back from disk."""
    if not isinstance(meta, Mapping):
        raise BadTypeError(f"meta must be a dict, not {type(meta).__name__}")
    try:
        return dict(json.loads(json.dumps(dict(meta), default=_python_number)))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadTypeError(f"meta must be what JSON can hold: {error}") from None


def _python_number(value: object) -> object:
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


def as_files(files: object) -> Files:
    if not isinstance(files, Mapping):
        raise BadTypeError(f"files must map names to bytes, not be a {type(files).__name__}")
    for name, content in files.items():
        is_content = isinstance(content, bytes | bytearray | memoryview | None)
        if not isinstance(name, str) or not is_content:
            raise BadTypeError(
                f"files must map names to bytes; {name!r} has {type(content).__name__}"
            )
    return {name: None if content is None else bytes(content) for name, content in files.items()}


def as_table(name: Any, dim: Any, dtype: Any, default: Any, key_type: Any) -> TableInfo:
    check_name(name, "table")
    if key_type not in ("int", "str"):
        raise BadValueError(f'key_type must be "int" or "str", not {key_type!r}')
    dim = whole_number(dim, "dim", 1, MAX_DIM)
    return TableInfo(name, dim, as_dtype(dtype), as_default(default), key_type)
