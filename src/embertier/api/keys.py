"""From whatever a user passes as keys to flat int64, exactly or not at all."""

import sys
from collections.abc import Iterator, KeysView, Mapping, Set
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from embertier.errors import BadTypeError, BadValueError, StateError
from embertier.kernels.cpu.checks import are_offsets
from embertier.kernels.layout import Array
from embertier.store.ids import Strings

if TYPE_CHECKING:
    import torch

MaybeDevice: TypeAlias = "torch.device | None"
MAX_KEYS = 2**31 - 1
_ARROW_EXPORTS = "__arrow_c_array__", "__arrow_c_stream__"
_INT64 = np.dtype(np.int64)


class Keys(NamedTuple):
    flat: Array  # int64
    shape: tuple[int, ...]  # that they came in
    strings: Strings | None  # if they came as strings

    def shown(self, place: int) -> int | str:
        """A key as it was given."""
        return self.strings[place] if self.strings else int(self.flat[place])


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _refuse_tracing() -> None:
    """Every tensor's values leave torch after this, and a tracer would lose sight of them."""
    fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if sys.modules["torch"].jit.is_tracing() or (fx and fx.get_proxy_mode()):
        raise StateError(
            "a trace would keep these rows as constants, whatever keys come later; trace only the "
            "dense part of the model, with the rows as its inputs, or use torch.compile"
        )


def on_host(tensor: Any) -> Any:
    _refuse_tracing()
    return tensor.detach().cpu()


def flat_on_device(integers: Any) -> Any:
    """A tensor as the GPU's kernels take it, which is int32 or int64."""
    _refuse_tracing()
    if integers.numel() > MAX_KEYS:
        raise BadValueError(f"a call takes at most {MAX_KEYS} keys")
    torch = sys.modules["torch"]
    if integers.dtype not in (torch.int32, torch.int64):
        integers = integers.view(torch.int64) if integers.itemsize == 8 else integers.long()
    return integers.reshape(-1)


def plain(array: Array, dtype: Any) -> Array:
    """The one kind of array that kernels are compiled for: contiguous, aligned and writable."""
    converted = np.asarray(array, dtype)
    return converted if converted.flags.carray else converted.copy()


def is_plain(values: object) -> TypeGuard[Array]:
    """Whether these are int64 that need no conversion, which is the common case."""
    return type(values) is np.ndarray and values.dtype is _INT64 and values.flags.carray


def _has_nulls(values: Any) -> bool:
    count = getattr(values, "null_count", 0)
    count = np.asarray(count()) if callable(count) else count  # in Polars it is a method
    return bool(np.any(count) or np.ma.is_masked(values))


def _as_array(keys: Any, what: str) -> Array:
    if is_tensor(keys):
        if keys.is_floating_point():
            raise BadTypeError(f"{what} must be integers, not {keys.dtype}")
        return np.asarray(on_host(keys))
    if not hasattr(keys, "__array__") and any(hasattr(keys, name) for name in _ARROW_EXPORTS):
        import pyarrow as pa

        keys = pa.chunked_array(keys)
    if _has_nulls(keys):
        raise BadValueError(f"{what} must not hold nulls")
    if hasattr(keys, "__array__"):
        return np.asarray(keys)
    if isinstance(keys, range | KeysView):
        keys = list(keys)
    if isinstance(keys, Set | Mapping | Iterator):
        raise BadTypeError(f"{what} must be a list or an array, not a {type(keys).__name__}")
    # NumPy's own guess would turn [-1, 2**63] into floats, and [1, "a"] into strings.
    try:
        return np.array(keys, dtype=object)
    except ValueError:
        raise BadValueError(f"{what} must form a regular array") from None


def _integers(array: Array, what: str) -> Array:
    flat = array.reshape(-1)
    if flat.dtype.kind in "iu" or not len(flat):
        return plain(flat, np.int64)
    if flat.dtype != object:
        why = "; floats cannot hold every integer, nor nulls" if flat.dtype.kind == "f" else ""
        raise BadTypeError(f"{what} must be integers, not {flat.dtype}{why}")
    for kind in set(map(type, flat)):
        if kind is bool or not issubclass(kind, Integral):
            example = next(value for value in flat if type(value) is kind)
            why = "; lists must be of one length" if kind is list else ""
            raise BadTypeError(
                f"{what} must be integers, not {kind.__name__} ({example!r:.60}){why}"
            )
    try:
        return np.array(flat.tolist(), np.int64)
    except OverflowError:
        values = [int(value) for value in flat]
    if min(values) < -(2**63) or max(values) >= 2**64:
        raise BadValueError(f"{what} must fit in 64 bits, and {max(values, key=abs)} does not")
    return np.array([value % 2**64 for value in values], np.uint64).view(np.int64)


def _is_text(array: Array) -> bool:
    if array.dtype == object and array.size:
        return isinstance(array.flat[0], str | bytes)
    return array.dtype.kind in "UTS"


def as_keys(keys: Any, key_type: str) -> Keys:
    if is_plain(keys):
        flat, shape, strings = keys if keys.ndim == 1 else keys.reshape(-1), keys.shape, None
    else:
        array = _as_array(keys, "keys")
        strings = Strings.of(array.ravel().tolist()) if _is_text(array) else None
        if strings and key_type != "str":
            raise BadTypeError('this table has integer keys; strings need key_type="str"')
        flat, shape = strings.hashes() if strings else _integers(array, "keys"), array.shape
    if len(flat) > MAX_KEYS:
        raise BadValueError(f"a call takes at most {MAX_KEYS} keys")
    return Keys(flat, shape, strings)


def as_offsets(offsets: Any, size: int) -> Array:
    if is_plain(offsets) and offsets.ndim == 1 and are_offsets(offsets, size):
        return offsets
    array = _as_array(offsets, "offsets")
    flat = _integers(array, "offsets")
    if array.ndim != 1 or not are_offsets(flat, size):
        raise BadValueError(
            f"offsets must be flat, start at 0, never decrease and end at len(keys), {size}, with "
            f"one entry more than there are bags; got {np.array2string(array, threshold=8)}"
        )
    return flat


def hash_keys(strings: Any) -> Array:
    """The keys that strings have in a table with `key_type="str"`.

    Each is the XXH64, with seed 0, of the string's UTF-8 bytes, viewed as int64.

        keys = embertier.hash_keys(["a", "b"])
    """
    array = _as_array(strings, "strings")
    return Strings.of(array.ravel().tolist()).hashes().reshape(array.shape)
