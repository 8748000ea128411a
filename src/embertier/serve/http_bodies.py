"""The bodies of inference over HTTP: JSON, and after it any binary tensors."""

import json
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from embertier.kernels.layout import Array
from embertier.serve import json_text
from embertier.serve.memory import Claim
from embertier.serve.refusal import Refusal, TooLarge
from embertier.serve.settings import MAX_JSON_BYTES, MAX_JSON_VALUES, MAX_REPLY_BYTES
from embertier.serve.tensors import DATATYPES, Call, Outputs, Texts, raw_of, strings_in

Body = bytes | bytearray
Parts = list[bytes | memoryview]
_WINDOWS = {b"gzip": 31, b"deflate": 15}
MOST_INFLATION = 1032  # of deflate
_PIECE_VALUES = 1024  # of JSON, for one call that holds the GIL
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_encoded = json.JSONEncoder(separators=(",", ":")).encode
# The JSON before binary tensors is mostly the same in each request. Its objects are only read.
_HEAD_BYTES, _parsed_head = 512, lru_cache(64)(json_text.parse)


def dumps(content: Any) -> bytes:
    return _encoded(content).encode()


def inflated(body: Body, encoding: bytes, most: int) -> bytes:
    if encoding not in _WINDOWS:
        raise Refusal("the Content-Encoding must be gzip or deflate", 415)
    try:
        whole = (stream := zlib.decompressobj(_WINDOWS[encoding])).decompress(body, most + 1)
    except zlib.error as error:
        raise Refusal(f"the body cannot be decompressed: {error}") from None
    if len(whole) > most:
        raise TooLarge(f"a request may have {most} bytes, also once it is decompressed")
    if not stream.eof or stream.unused_data:
        raise Refusal("the compressed body is cut short, or has more after its end")
    return whole


def json_length(body: Body, given: bytes) -> int:
    if not given.isdigit() or len(given) > 18 or (length := int(given) or len(body)) > len(body):
        raise Refusal("Inference-Header-Content-Length must be a length within the body")
    if length > MAX_JSON_BYTES:
        raise TooLarge(f"JSON may have {MAX_JSON_BYTES} bytes; send binary tensors")
    return length


def _part(fields: Any, name: str, kind: type) -> Any:
    """A field that is null is as if it were left out."""
    if isinstance(fields, dict):
        if (value := fields.get(name)) is None:
            return kind()
        if isinstance(value, kind):
            return value
    raise Refusal(f"expected a JSON object whose {name!r} is a {kind.__name__}")


def decode(call: Call, body: Body, start: int) -> dict[str, bool]:
    """Fill the call from JSON that ends at `start`. Gives each output's own `binary_data`."""
    try:
        is_head = start <= _HEAD_BYTES and start < len(body)
        request = _parsed_head(bytes(body[:start])) if is_head else json_text.parse(body[:start])
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not JSON: {error}") from None
    for name, value in _part(request, "parameters", dict).items():
        call.set_parameter(name, value)
    for tensor in _part(request, "inputs", list):
        if (size := _part(tensor, "parameters", dict).get("binary_data_size")) is None:
            content = _part(tensor, "data", list)
        elif type(size) is int and 0 <= size <= len(body) - start:
            content = memoryview(body)[start : (start := start + size)]
        else:
            name = _part(tensor, "name", str)
            raise Refusal(f"the body ends before the binary_data_size of {name!r:.60}")
        call.add(tensor.get("name"), tensor.get("datatype"), tensor.get("shape"), content)
    if start != len(body):
        raise Refusal(f"the body has {len(body) - start} bytes that belong to no input")
    if request.get("id") is not None:
        call.id = _part(request, "id", str)
    binary = {}
    for output in _part(request, "outputs", list):
        call.ask_for(name := _part(output, "name", str))
        if (choice := _part(output, "parameters", dict).get("binary_data")) is not None:
            binary[name] = bool(choice)
    return binary


def _listed(values: Array | Texts) -> Iterator[list[Any]]:
    if isinstance(values, Texts):
        yield from (list(strings_in(piece)) for piece in values.pieces)
        return
    flat = values.reshape(-1)
    for start in range(0, len(flat), _PIECE_VALUES):
        piece = flat[start : start + _PIECE_VALUES]
        if piece.dtype.kind == "f":  # JSON has no infinity
            piece = np.nan_to_num(piece, posinf=_FLOAT32_MAX, neginf=-_FLOAT32_MAX)
        yield piece.tolist()


def json_cost(outputs: Outputs, as_json: list[str]) -> int:
    """Of encoding these outputs, as the offloader counts it."""
    if (count := sum(outputs[name].size for name in as_json)) > MAX_JSON_VALUES:
        raise TooLarge(
            f"a JSON reply may have {MAX_JSON_VALUES} values, not {count}; ask for binary data"
        )
    return 8 * count + sum(outputs[name].nbytes for name in as_json) // 4


@lru_cache(64)
def _usual_opening(*fields: tuple[str, str]) -> bytes:
    return dumps(dict(fields))


@lru_cache(256)
def _described(name: str, dtype: Any, shape: Any, size_bytes: int | None) -> bytes:
    tensor = {"name": name, "datatype": DATATYPES[dtype], "shape": shape}
    raw = {} if size_bytes is None else {"parameters": {"binary_data_size": size_bytes}}
    return dumps(tensor | raw)


def encode(
    about: dict[str, Any], outputs: Outputs, as_json: list[str], claim: Claim
) -> tuple[Parts, Parts]:
    """The parts of the reply's JSON, and of its binary tensors."""
    opening = dumps(about) if "id" in about else _usual_opening(*about.items())
    text, raws, size_bytes = Parts([opening[:-1] + b',"outputs":[']), Parts(), 0
    for place, (name, values) in enumerate(outputs.items()):
        raw_bytes = None if name in as_json else values.nbytes
        form = b"," * bool(place) + _described(name, values.dtype, values.shape, raw_bytes)
        if raw_bytes is not None:
            raws += raw_of(values)
            text.append(form)
            continue
        text.append(form[:-1] + b',"data":[')
        for number, piece in enumerate(_listed(values)):
            text.append(b"," * bool(number) + dumps(piece)[1:-1])
            claim.take(len(text[-1]))
            if (size_bytes := size_bytes + len(text[-1])) > MAX_REPLY_BYTES:
                raise TooLarge(
                    f"a reply may have {MAX_REPLY_BYTES} bytes, and in JSON this has more; "
                    "ask for binary data"
                )
        text.append(b"]}")
    return [*text, b"]}"], raws
