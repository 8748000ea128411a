"""The protocol's gRPC messages, in a pool of their own, so that no client's stubs clash with them.

A field is "name number type", with * before a repeated type and ? before one of a choice.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_MESSAGES = {
    "Empty": "",
    "Probe": "service 1 string",
    "Health": "status 1 int32",
    "Truth": "value 1 bool",
    "Named": "name 1 string, version 2 string",
    "Server": "name 1 string, version 2 string, extensions 3 *string",
    "TensorForm": "name 1 string, datatype 2 string, shape 3 *int64",
    "Metadata": """name 1 string, versions 2 *string, platform 3 string, inputs 4 *TensorForm,
        outputs 5 *TensorForm""",
    "InputForm": "name 1 string, data_type 2 int32, dims 4 *int64, optional 8 bool",
    "OutputForm": "name 1 string, data_type 2 int32, dims 3 *int64",
    "Config": """name 1 string, platform 2 string, max_batch_size 4 int32, input 5 *InputForm,
        output 6 *OutputForm, backend 17 string""",
    "ConfigReply": "config 1 Config",
    "Value": "truth 1 ?bool, signed 2 ?int64, text 3 ?string, real 4 ?double, unsigned 5 ?uint64",
    "Parameter": "key 1 string, value 2 Value",
    "Contents": """BOOL 1 *bool, INT 2 *int32, INT64 3 *int64, UINT 4 *uint32, UINT64 5 *uint64,
        FP32 6 *float, FP64 7 *double, BYTES 8 *bytes""",
    "Tensor": "name 1 string, datatype 2 string, shape 3 *int64, contents 5 Contents",
    "Wanted": "name 1 string",
    "Request": """model_name 1 string, model_version 2 string, id 3 string, parameters 4 *Parameter,
        inputs 5 *Tensor, outputs 6 *Wanted, raw 7 *bytes""",
    "Reply": "model_name 1 string, model_version 2 string, id 3 string, outputs 5 *Tensor",
}
REQUEST_RAW, REPLY_RAW = 7, 6  # the fields of raw tensors
# The numbers of Triton's enum of datatypes.
TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING"


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="embertier", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for title, number, kind in map(str.split, filter(None, fields.split(","))):
            label = kinds.LABEL_REPEATED if kind[0] == "*" else kinds.LABEL_OPTIONAL
            field = message.field.add(name=title, number=int(number), label=label)
            plain = kind.lstrip("*?")
            if plain in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{plain}"
            else:
                field.type = getattr(kinds, f"TYPE_{plain.upper()}")
            if kind[0] == "?":
                field.oneof_index = 0
        if "?" in fields:
            message.oneof_decl.add(name="choice")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _MESSAGES}


CLASSES = _classes()
