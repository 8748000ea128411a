"""What each thing that can be asked of a store has in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from embertier.kernels.layout import Array
from embertier.serve.memory import Claim
from embertier.serve.refusal import Refusal, TooLarge
from embertier.serve.served import Served
from embertier.serve.settings import MAX_REPLY_BYTES, Limits
from embertier.serve.tensors import DATATYPES, Call, Outputs
from embertier.serve.turns import Kind

BATCH_BYTES = 8 << 20  # of work; a larger job is long, and is done alone
KEY_BYTES = 128  # what finding a row takes, besides the row
_COPIES = 2  # of a reply: as arrays, and as a message
_TRITONS = "binary_data_output", "priority", "timeout", "sequence_", "triton_"  # its clients' own


class Spec(NamedTuple):
    datatypes: str  # those that it may have, the usual one first
    shape: tuple[int, ...] = (-1,)
    optional: bool = False

    @property
    def usual(self) -> str:
        return self.datatypes.split()[0]


@dataclass
class Job:
    """A checked request. Those of one `group` can be done together."""

    claim: Claim
    group: Hashable
    given: Any
    reply_bytes: int
    scratch_bytes: int  # what else it holds while it is done
    work_bytes: int  # what it reads or writes, as a measure of its time
    is_long: bool

    @property
    def needed_bytes(self) -> int:
        return _COPIES * self.reply_bytes + self.scratch_bytes

    def grow(self, reply_bytes: int = 0, scratch_bytes: int = 0) -> None:
        """To sizes that only the work has shown. A job that is done again pays once."""
        more_reply = max(reply_bytes - self.reply_bytes, 0)
        more_scratch = max(scratch_bytes - self.scratch_bytes, 0)
        self.claim.take(_COPIES * more_reply + more_scratch)
        self.reply_bytes += more_reply
        self.scratch_bytes += more_scratch


class Operation(ABC):
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    parameters: ClassVar[tuple[str, ...]] = ()
    kind: ClassVar[Kind]
    has_other_outputs: ClassVar[bool] = False  # which only the work shows

    def __init__(self, served: Served, limits: Limits) -> None:
        self.served, self.store, self.limits = served, served.store, limits

    @property
    def is_offered(self) -> bool:
        return True

    def job_for(self, call: Call) -> Job:
        """This waits for nothing, and takes no longer than decoding the call did."""
        inputs = self.inputs
        for name, values in call.inputs.items():
            if name not in inputs:
                raise Refusal(f"there is no input {name!r:.60}; there are: {', '.join(inputs)}")
            allowed = inputs[name].datatypes.split()
            if (datatype := DATATYPES[values.dtype]) not in allowed:
                raise Refusal(f"{name} must be {' or '.join(allowed)}, not {datatype}")
        for name, spec in inputs.items():
            if not spec.optional and name not in call.inputs:
                raise Refusal(f"the input {name} is missing")
        for name in call.parameters:
            if name not in self.parameters and not name.startswith(_TRITONS):
                known = ", ".join(self.parameters) or "none"
                hint = f", and the input {name.upper()}" if name.upper() in inputs else ""
                raise Refusal(f"there is no parameter {name!r:.60}; there are: {known}{hint}")
        for name in call.outputs:
            if name not in self.outputs and not self.has_other_outputs:
                known = ", ".join(self.outputs)
                raise Refusal(f"there is no output {name!r:.60}; there are: {known}")
        if (size := (job := self.prepare(call)).reply_bytes) > MAX_REPLY_BYTES:
            raise TooLarge(f"the reply would have {size} bytes, and the most is {MAX_REPLY_BYTES}")
        return job

    @abstractmethod
    def prepare(self, call: Call) -> Job: ...

    @abstractmethod
    def run(self, jobs: Sequence[Job]) -> list[Outputs]: ...

    def flat(self, call: Call, name: str) -> Array:
        if (values := call.inputs[name]).size > self.limits.keys:
            raise TooLarge(f"{name} has {values.size} values, and the most is {self.limits.keys}")
        return values.reshape(-1)

    def table_in(self, call: Call, choices: list[str]) -> str:
        name = call.parameters.get("table", choices[0] if len(choices) == 1 else None)
        if name not in choices:
            raise Refusal(f"give the parameter 'table', one of: {', '.join(choices[:40])}")
        return str(name)


def joined(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def split(outputs: Mapping[str, Array], sizes: Sequence[int]) -> list[dict[str, Any]]:
    """Each job's share of the rows."""
    shares, stop = [], 0
    for size in sizes:
        start, stop = stop, stop + size
        shares.append({name: values[start:stop] for name, values in outputs.items()})
    return shares
