"""Click scores from a trained model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from embertier.formats import clicks
from embertier.formats.click_schema import Schema
from embertier.kernels.layout import Array
from embertier.serve.operation import BATCH_BYTES, KEY_BYTES, Job, Operation, Spec, split
from embertier.serve.refusal import Refusal
from embertier.serve.tensors import DTYPES, Call, Outputs
from embertier.serve.turns import Kind

if TYPE_CHECKING:
    from embertier.models.click_model import ClickModel

MAX_ROWS = 65_536
WORK_BYTES, ACTIVATION_BYTES = 2048, 8192  # for each row


def _most_listed_ids(schema: Schema, columns: dict[str, Array]) -> int:
    """Beyond one for each cell. Any of these marks may cut a list."""
    total = 0
    for name in schema.lists:
        if name in columns and columns[name].dtype == object:
            marks = {*"|, \t\n\f\r", *schema.gaps.get(name, "")}
            total += sum(map("".join(columns[name]).count, marks))
    return total


class Predict(Operation):
    """Each column of the log that the model was trained on is an input, with its cells as there."""

    outputs = {"SCORES": Spec("FP32")}  # noqa: RUF012
    kind = Kind.PREDICTION

    @property
    def is_offered(self) -> bool:
        return self.served.trained.click_model is not None

    @property
    def inputs(self) -> dict[str, Spec]:  # type: ignore[override]
        schema, others = self._model().schema, " ".join(DTYPES)
        usual = dict.fromkeys(schema.dense, "FP32") | dict.fromkeys(schema.ids, "BYTES")
        return {name: Spec(f"{first} {others}") for name, first in usual.items()}

    def _model(self) -> "ClickModel":
        if not (model := self.served.trained.click_model):
            raise Refusal("the store has no click model now", 404)
        return model

    def prepare(self, call: Call) -> Job:
        columns = {name: self.flat(call, name) for name in call.inputs}
        rows = max(sizes := set(map(len, columns.values())))
        if len(sizes) > 1 or not 0 < rows <= MAX_ROWS:
            status = 413 if rows > MAX_ROWS else 400
            raise Refusal(f"all inputs need one length, from 1 to {MAX_ROWS}", status)
        list_bytes = KEY_BYTES * _most_listed_ids(self._model().schema, columns)
        work_bytes = WORK_BYTES * rows + list_bytes
        scratch_bytes = ACTIVATION_BYTES * rows + list_bytes
        is_long = work_bytes > BATCH_BYTES
        return Job(call.claim, None, columns, 4 * rows, scratch_bytes, work_bytes, is_long)

    def run(self, jobs: Sequence[Job]) -> list[Outputs]:
        import torch

        model = self._model()
        blocks = [self._converted(model.schema, job.given) for job in jobs]
        with torch.no_grad():
            scores = model(clicks.as_clicks(model.schema, blocks)).sigmoid().numpy(force=True)
        return split({"SCORES": scores}, list(map(len, blocks)))

    @staticmethod
    def _converted(schema: Schema, columns: dict[str, Array]) -> Any:
        def given(name: str) -> tuple[Any, Any]:
            if name not in columns:
                raise Refusal(f"the input {name} is missing")
            values = columns[name]
            values = values.astype(np.float32) if values.dtype == np.float16 else values
            return pa.array(values), lambda i: f"value {i} of {name}"

        labels = np.zeros(max(map(len, columns.values())), np.float32)
        try:
            return clicks.converted(schema, labels, given, False)
        except (pa.ArrowException, UnicodeError) as error:
            raise Refusal(f"an input cannot be read: {error}") from None
