"""The messages of inference over gRPC. Raw tensors bypass protobuf, which would copy them."""

import re
from typing import Any

from google.protobuf.message import DecodeError

from embertier.serve.protos import CLASSES, REPLY_RAW, REQUEST_RAW
from embertier.serve.refusal import Refusal
from embertier.serve.tensors import DATATYPES, MAX_TENSORS, Call, Outputs, concatenated, raw_of

MOST_GROWTH = 20  # bytes of a parsed message for one of its own, as for many empty strings
_WHOLE_BYTES = 32 << 10
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_MAX_FIELDS = 4 * MAX_TENSORS + 16


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """Its value, and its end."""
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise DecodeError


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def without_raw(data: bytes) -> tuple[list[memoryview], list[memoryview]]:
    """A request's fields that are left to parse, and the raw tensors that were among them."""
    whole, fields, raws, stop = memoryview(data), list[memoryview](), list[memoryview](), 0
    if len(data) <= _WHOLE_BYTES:
        return [whole], raws
    while (start := stop) < len(data):
        if len(fields) + len(raws) == _MAX_FIELDS:
            raise Refusal(f"a request may have {MAX_TENSORS} each of inputs, outputs, parameters")
        tag, content = _read_varint(data, start)
        if tag & 7 == _SIZED:
            size, content = _read_varint(data, content)
            stop = content + size
        elif tag & 7 == _VARINT:
            stop = _read_varint(data, content)[1]
        else:
            stop = content + _FIXED_BYTES.get(tag & 7, len(data))
        if stop > len(data):
            raise DecodeError
        if tag == REQUEST_RAW << 3 | _SIZED:
            raws.append(whole[content:stop])
        else:
            fields.append(whole[start:stop])
    return fields, raws


def parse(fields: list[memoryview]) -> Any:
    request = CLASSES["Request"]()
    for field in fields:
        request.MergeFromString(field)
    return request


def _typed(tensor: Any) -> Any:
    name = re.sub(r"(?<=INT)(8|16|32)$", "", tensor.datatype[:8])  # narrow integers share a field
    fields = tensor.contents.ListFields()
    return next((values for field, values in fields if field.name == name), ())


def decode(call: Call, request: Any, raws: list[memoryview]) -> None:
    raws = raws or [memoryview(raw) for raw in request.raw]
    if raws and len(raws) != len(request.inputs):
        raise Refusal("raw_input_contents needs an entry for each input")
    call.id = request.id
    for output in request.outputs:
        call.ask_for(output.name)
    for entry in request.parameters:
        call.set_parameter(entry.key, next((value for _, value in entry.value.ListFields()), None))
    for place, tensor in enumerate(request.inputs):
        content = raws[place] if raws else _typed(tensor)
        call.add(tensor.name, tensor.datatype, tensor.shape[:16], content)


def encode(name: str, version: int, call: Call, outputs: Outputs) -> bytes:
    forms = [
        {"name": title, "datatype": DATATYPES[values.dtype], "shape": values.shape}
        for title, values in outputs.items()
    ]
    head = CLASSES["Reply"](model_name=name, model_version=str(version), id=call.id, outputs=forms)
    parts = [head.SerializeToString()]
    for values in outputs.values():
        parts += [bytes([REPLY_RAW << 3 | _SIZED]) + _varint(values.nbytes), *raw_of(values)]
    return concatenated(parts)
