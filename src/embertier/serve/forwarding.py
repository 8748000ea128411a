"""Calls of a user's own module."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from embertier.errors import Error
from embertier.kernels.layout import Array
from embertier.serve.operation import BATCH_BYTES, KEY_BYTES, Job, Operation, Spec, joined, split
from embertier.serve.predicting import ACTIVATION_BYTES, MAX_ROWS, WORK_BYTES
from embertier.serve.refusal import Refusal, TooLarge
from embertier.serve.served import Served
from embertier.serve.settings import MAX_REPLY_BYTES, Limits
from embertier.serve.tensors import DATATYPES, DTYPES, Call, Outputs
from embertier.serve.turns import Kind

if TYPE_CHECKING:
    from embertier.serve.module import UserModule

Arrays = dict[str, Array]
_ANY = " ".join(["FP32", *DTYPES])
_FIRST_CHECKS, _CHECK_EVERY = 8, 256  # of batches
_OF_INPUTS = re.compile("shape|size|dimension|dtype|scalar type", re.I)  # in PyTorch's errors

_log = logging.getLogger("embertier")


def _are_close(first: Arrays, second: Arrays) -> bool:
    """A product's last bits depend on the size of its batch."""

    def is_close(a: Array, b: Array) -> bool:
        if a.shape != b.shape or a.dtype.kind != "f":
            return bool(np.array_equal(a, b))
        scale = np.abs(a, where=np.isfinite(a), out=np.zeros_like(a)).max(initial=0)
        return bool(np.allclose(a, b, 0, 100 * np.finfo(a.dtype).eps * scale, equal_nan=True))

    return list(first) == list(second) and all(is_close(first[n], second[n]) for n in first)


def _are_same(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(values, second[name]) for name, values in first.items())


class Forward(Operation):
    """Requests are joined along their first axis, for as long as that changes no answer.

    Only the module knows whether its rows bear on each other. So the first batches with each set of
    inputs, and a few later ones, are also done one request at a time, and compared.
    """

    outputs = {"OUTPUT0": Spec("FP32")}  # noqa: RUF012
    kind, has_other_outputs = Kind.PREDICTION, True

    def __init__(self, served: Served, limits: Limits) -> None:
        super().__init__(served, limits)
        self._joins, self._batches = served.model.joins_requests, Counter[Hashable]()

    @property
    def is_offered(self) -> bool:
        return self.served.trained.module is not None

    @property
    def _user(self) -> "UserModule":
        assert self.served.trained.module
        return self.served.trained.module

    @property
    def inputs(self) -> dict[str, Spec]:  # type: ignore[override]
        return {name: Spec(_ANY, optional=is_so) for name, is_so in self._user.arguments.items()}

    def prepare(self, call: Call) -> Job:
        values = sum(len(self.flat(call, name)) for name in call.inputs)
        lengths = {given.shape[:1] for given in call.inputs.values()}
        # Flat keys and their offsets have two lengths, and the shorter counts the bags.
        if (rows := min((length[0] for length in lengths if length), default=1)) > MAX_ROWS:
            raise TooLarge(f"a request may have {MAX_ROWS} rows, not {rows}")
        value_bytes = values * (KEY_BYTES + 4 * self._user.widest)
        work_bytes, scratch_bytes = (
            size * rows + value_bytes for size in (WORK_BYTES, ACTIVATION_BYTES)
        )
        group: Hashable = object()
        if self._joins and rows and lengths == {(rows,)}:
            group = frozenset((n, given.dtype, given.shape[1:]) for n, given in call.inputs.items())
        is_long = work_bytes > BATCH_BYTES
        return Job(call.claim, group, call, 4 * rows, scratch_bytes, work_bytes, is_long)

    def run(self, jobs: Sequence[Job]) -> list[Outputs]:
        given: list[Arrays] = [job.given.inputs for job in jobs]
        replies = self._batched(given) if len(jobs) > 1 else [self._answer(given[0])]
        for job, reply in zip(jobs, replies, strict=True):
            if lacking := [name for name in job.given.outputs if name not in reply]:
                raise Refusal(
                    f"there is no output {lacking[0]!r:.60}; there are: {', '.join(reply)}"
                )
            if (size := sum(values.nbytes for values in reply.values())) > MAX_REPLY_BYTES:
                raise TooLarge(f"the reply has {size} bytes, and the most is {MAX_REPLY_BYTES}")
            job.grow(reply_bytes=size)
        return [dict(reply) for reply in replies]

    def _batched(self, given: list[Arrays]) -> list[Arrays]:
        together = self._together(given) if self._joins else None
        done = self._batches[names := frozenset(given[0])]
        if together and done >= _FIRST_CHECKS and done % _CHECK_EVERY:
            self._batches[names] += 1
            return together
        alone = list(map(self._answer, given))  # a bad request raises here, and is then found
        if together and all(map(_are_close, alone, together)):
            self._batches[names] += not all(_are_same(given[0], other) for other in given[1:])
        elif self._joins:
            self._joins = False
            _log.warning("a batch changes the module's answers, so each request now goes alone")
        return alone

    def _together(self, given: list[Arrays]) -> list[Arrays] | None:
        sizes = [len(next(iter(inputs.values()))) for inputs in given]
        try:
            outputs = self._called({name: joined([x[name] for x in given]) for name in given[0]})
        except (Exception, SystemExit):
            return None
        has_rows = all(values.shape[:1] == (sum(sizes),) for values in outputs.values())
        return split(outputs, sizes) if has_rows else None

    def _answer(self, inputs: Arrays) -> Arrays:
        try:
            return self._called(inputs)
        except Error:
            raise
        except (Exception, SystemExit) as error:
            message = f"the module raised {type(error).__name__}: {error}"
            is_misfit = isinstance(error, RuntimeError) and _OF_INPUTS.search(str(error))
            if is_misfit or isinstance(error, ValueError | IndexError):
                raise Refusal(message) from None
            _log.error("%s", message, exc_info=error)
            raise Refusal(message, 500) from None

    def _called(self, inputs: Arrays) -> Arrays:
        import torch

        def tensor(values: Array) -> Any:
            """A copy, since the module may write to it, and a request may be run again."""
            values = values.copy()
            return values if values.dtype == object else torch.from_numpy(values).to(user.device)

        def array(name: str, values: Any) -> Array:
            if not isinstance(values, torch.Tensor):
                raise TypeError(f"its output {name} is a {type(values).__name__}, not a tensor")
            values = values.float() if values.dtype == torch.bfloat16 else values
            if (result := np.array(values.numpy(force=True), order="C")).dtype not in DATATYPES:
                raise TypeError(f"its output {name} is {values.dtype}, which cannot be sent")
            return result

        user = self._user
        with torch.no_grad():
            result = user.module(**{name: tensor(values) for name, values in inputs.items()})
        if not isinstance(result, Mapping):
            parts = result if isinstance(result, tuple | list) else [result]
            result = {f"OUTPUT{i}": part for i, part in enumerate(parts)}
        return {str(name): array(name, values) for name, values in result.items()}
