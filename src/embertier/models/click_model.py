"""A DLRM for one log's columns, and how it is described in a store."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from embertier import nn
from embertier.api.store import Store
from embertier.errors import BadValueError, check_format
from embertier.formats.click_schema import Schema
from embertier.formats.clicks import ClickLog, Clicks
from embertier.formats.names import CLICK_MODEL
from embertier.kernels.layout import Array
from embertier.models.dlrm import DLRM
from embertier.models.metrics import ClickMetrics
from embertier.models.team import Team

FORMAT = 2  # since which a schema has gaps
_SAMPLE_ROWS, _SCORE_ROWS = 8192, 2048
_MOST_DEVIATIONS = 8.0


@dataclass(frozen=True)
class Settings:
    dim: int = 16
    bottom: tuple[int, ...] = (512, 256)
    top: tuple[int, ...] = (512, 256)
    interaction: str = "dot"
    dtype: str | None = None  # as planned, or else float32
    batch_size: int = 2048
    lr: float = 0.02
    dense_lr: float = 0.001
    seed: int = 0
    min_count: int = 1
    expire_after: int | None = None
    hash_rows: int | None = None


def saved_run(store: Store) -> dict[str, Any] | None:
    saved: dict[str, Any] | None = store.meta.get(CLICK_MODEL)
    if saved:
        check_format("the model", saved["format"], FORMAT)
    return saved


def _squashed(values: torch.Tensor) -> torch.Tensor:
    return values.abs().log1p().copysign(values)


class ClickModel(torch.nn.Module):
    """A dense value goes in as its logarithm, standardised, and as whether it is missing."""

    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, store: Store, schema: Schema, settings: Settings) -> None:
        super().__init__()
        self.schema, self.settings = schema, settings
        dtypes = store._backend.status.options.plan.dtype if settings.dtype is None else {}
        if saved_run(store):  # `compress` may have changed them
            dtypes = {name: store[name].dtype for name in store}
        dim, usual = settings.dim, settings.dtype or "float32"
        tables = [
            store.create_table(name, dim, dtypes.get(name, usual), exist_ok=True)
            for name in schema.tables
        ]
        sparse = nn.EmbeddingBagCollection(
            tables,
            seed=settings.seed,
            min_count=settings.min_count,
            expire_after=settings.expire_after,
            hash_rows=settings.hash_rows,
        )
        bottom, top, interaction = settings.bottom, settings.top, settings.interaction
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.seed)
            self.dlrm = DLRM(
                sparse, 2 * len(schema.dense), bottom=bottom, top=top, interaction=interaction
            )
        self.register_buffer("mean", torch.zeros(len(schema.dense)))
        self.register_buffer("deviation", torch.ones(len(schema.dense)))
        if device := store._backend.status.device:
            self.to(device)

    @classmethod
    def described_in(cls, store: Store) -> Self:
        """The model of a store's last commit, which still lacks its dense weights."""
        if not (saved := saved_run(store)):
            raise BadValueError(f"{store.path} has no click model; make one with `train dlrm`")
        settings = Settings(**saved["settings"])
        settings = replace(settings, bottom=tuple(settings.bottom), top=tuple(settings.top))
        return cls(store, Schema(**saved["schema"]), settings)

    def description(self) -> dict[str, Any]:
        return {"format": FORMAT, "schema": asdict(self.schema), "settings": asdict(self.settings)}

    def calibrate(self, log: ClickLog) -> None:
        """Take the scale of the dense values, and the rate of clicks, from the first rows."""
        first = next(log.batches(_SAMPLE_ROWS))
        values = _squashed(torch.from_numpy(first.dense).double())
        mean = values.nanmean(0).nan_to_num()
        deviation = (values - mean).square().nanmean(0).sqrt()
        self.mean.copy_(mean)
        self.deviation.copy_(torch.where(deviation > 1e-6, deviation, 1))
        odds = (first.labels.sum() + 1) / (len(first.labels) - first.labels.sum() + 1)
        torch.nn.init.constant_(self.dlrm.top[-1].bias, float(np.log(odds)))  # type: ignore[arg-type]

    def forward(self, batch: Clicks) -> torch.Tensor:
        values = _squashed(torch.from_numpy(batch.dense).to(self.mean.device))
        scaled = ((values - self.mean) / self.deviation).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        dense = torch.cat([scaled.nan_to_num(), values.isnan().float()], 1)
        logits: torch.Tensor = self.dlrm(dense, batch.keys, batch.offsets)
        return logits

    def keys_in(self, batch: Clicks) -> dict[str, Array]:
        cuts = batch.offsets[np.arange(len(self.schema.ids) + 1) * len(batch.labels)]
        return dict(zip(self.dlrm.sparse.features, np.split(batch.keys, cuts[1:-1]), strict=True))

    def logits(
        self, log: ClickLog, part: Callable[[int], slice] = slice
    ) -> Iterator[tuple[Array, Array]]:
        """Batches of logits and labels, in the log's order. This leaves the model in eval mode."""
        batches = log.batches(_SCORE_ROWS, part=part)
        for batch in nn.lookahead(batches, self.eval(), 2, keys=self.keys_in):
            with torch.no_grad():
                logits = self(batch).numpy(force=True)
            yield logits, batch.labels

    def evaluate(self, log: ClickLog, team: Team) -> dict[str, float | None]:
        metrics = ClickMetrics()
        for batch in self.logits(log, team.part):
            metrics.add(*batch)
        metrics.combine(team.total)
        return metrics.result()
