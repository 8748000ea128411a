"""`train dlrm` and `predict`."""

import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

from embertier.cli import options, output, ranks
from embertier.cli.options import hints, named, option, reader
from embertier.cli.snapshots import SnapshotUrl, fetch_checkpoint, sending
from embertier.cli.streams import KafkaConfig, Publish, publishing
from embertier.errors import BadValueError
from embertier.kernels.layout import Array

if TYPE_CHECKING:
    from embertier.models.retrieval import Training
    from embertier.models.trainer import Position, Trainer

app = typer.Typer(no_args_is_help=True, help="Train a model whose tables live in a store.")
_MODEL, _IDS, _RUN = "Model", "Ids", "Run"
_SCORES = {"auc": "AUC", "log_loss": "log loss", "normalised_entropy": "normalised entropy"}


def _sizes(text: str | None, flag: str) -> tuple[int, ...] | None:
    parts = (text or "").replace("-", " ").replace(",", " ").split()
    if not all(part.isascii() and part.isdecimal() for part in parts):
        raise BadValueError(f"{flag} takes sizes such as 512,256, not {text!r}")
    return None if text is None else tuple(map(int, parts))


@contextmanager
def stopping_cleanly(trainer: "Trainer | Training") -> Iterator[None]:
    """The first Ctrl-C or SIGTERM ends the run after its step, and the second at once."""

    def stop(*_: object) -> None:
        if trainer.stop:
            raise KeyboardInterrupt
        trainer.stop = True

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _scores_line(scores: dict[str, Any]) -> str:
    known = (name for name in _SCORES if scores.get(name) is not None)
    return ", ".join(f"{_SCORES[name]} {scores[name]:.4f}" for name in known)


@app.command()
def dlrm(
    data: Annotated[
        list[Path], Argument(metavar="DATA...", help="Click logs, or folders of them.")
    ],
    path: options.NewStore,
    evaluate: Annotated[
        Path | None, Option("--eval", help="A log to score after each epoch.")
    ] = None,
    resume: options.Resume = False,
    label: options.Label = None,
    dense: options.Dense = None,
    ids: options.Ids = None,
    lists: options.Lists = None,
    ignore: options.Ignore = None,
    file_format: options.Format = None,
    encoding: options.Encoding = None,
    dim: Annotated[int | None, option(_MODEL, "Values in a row.", 16)] = None,
    bottom: Annotated[str | None, option(_MODEL, "The dense MLP's sizes.", "512,256")] = None,
    top: Annotated[str | None, option(_MODEL, "The last MLP's sizes.", "512,256")] = None,
    interaction: Annotated[str | None, option(_MODEL, "dot or dcn.", "dot")] = None,
    dtype: Annotated[str | None, option(_MODEL, "float32, float16 or bfloat16.", "float32")] = None,
    min_count: Annotated[int | None, option(_IDS, "Sightings before an id gets a row.", 1)] = None,
    expire_after: Annotated[int | None, option(_IDS, "Steps unseen until it loses it.")] = None,
    hash_rows: Annotated[int | None, option(_IDS, "Hash each column into so many rows.")] = None,
    epochs: Annotated[int | None, option(_RUN, "Passes over the data.", 1, min=1)] = None,
    batch_size: Annotated[
        int | None, option(_RUN, "Rows in a step.", "32 to 2048, by the data", min=1, max=1 << 20)
    ] = None,
    lr: Annotated[float | None, option(_RUN, "Of row-wise Adagrad.", 0.02, min=0)] = None,
    dense_lr: Annotated[
        float | None, option(_RUN, "Of Adam.", "up to 0.001, by the batch", min=0)
    ] = None,
    seed: Annotated[int | None, option(_RUN, "Of weights and shuffling.", 0)] = None,
    hogwild: Annotated[
        int, option(_RUN, "Trainer threads. With several, runs differ.", 1, min=1, max=256)
    ] = 1,
    checkpoint_every: options.CheckpointEvery = None,
    snapshot: SnapshotUrl = None,
    sharding: Annotated[str | None, option(ranks.PANEL, "row, table or replicated.", "row")] = None,
    wire: Annotated[
        str | None, option(ranks.PANEL, "float32, bfloat16 or int8.", "float32")
    ] = None,
    servers: Annotated[int, option(ranks.PANEL, "Ranks that only hold tables.", 0, min=0)] = 0,
    asynchronous: Annotated[
        bool, named("--asynchronous", ranks.PANEL, "Trainers do not wait for each other.")
    ] = False,
    timeout: ranks.Timeout = None,
    publish: Publish = None,
    kafka_config: KafkaConfig = None,
    plan: options.PlanFile = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Train a click model on logs of text, JSON, Parquet or Arrow."""
    given = {**locals(), "bottom": _sizes(bottom, "--bottom"), "top": _sizes(top, "--top")}
    from embertier.formats.click_schema import Roles
    from embertier.formats.tabular import files_in
    from embertier.models.click_model import Settings
    from embertier.models.runs import Request, start

    settings = {f.name: given[f.name] for f in fields(Settings) if given[f.name] is not None}
    roles = Roles(label, dense or (), ids or (), ignore or (), lists or ())
    request = Request(data, evaluate, resume, roles, settings, epochs, hints(file_format, encoding))
    if hogwild > 1 and ranks.is_launched():
        raise BadValueError("--hogwild is for one process; ranks have --servers and --asynchronous")
    files_in([*data, *filter(None, [evaluate])])  # before a writer joins a store's shards
    fetch_checkpoint(snapshot, path, resume, timeout)
    sharing = {n: given[n] for n in ("sharding", "wire", "servers", "asynchronous", "timeout")}
    with (
        ranks.training_store(path, ram, gpu, threads, plan, **sharing) as store,
        publishing(store, publish, kafka_config),
        sending(store, snapshot),
    ):
        trainer = start(store, request)
        output.note(*trainer.model.schema.describe())
        result = train(trainer, hogwild, checkpoint_every)
        result |= {"schema": asdict(trainer.model.schema), "version": store.version}
    if trainer.stopped and trainer.position.epoch < trainer.position.epochs:
        output.note(f"Stopped and saved at {result['rows']:,} rows. Go on with --resume.")
        raise typer.Exit(130)
    output.show(as_json, result, *result_lines(result))


def train(trainer: "Trainer", threads: int = 1, save_every: int | None = None) -> dict[str, Any]:
    position, scores = trainer.position, dict[str, Any]()
    before = position.rows
    with stopping_cleanly(trainer), output.progress("Training", "rows") as advance:

        def report(now: "Position") -> None:
            advance(now.rows, None, f"epoch {now.epoch + 1}, loss {now.loss:.4f}")

        for scores in trainer.run(threads, save_every, report):
            line = f"Epoch {position.epoch}: training loss {position.loss:.4f}"
            output.note("; ".join(filter(None, [line, _scores_line(scores)])))
    speed = (position.rows - before) / max(trainer.seconds, 1e-9)
    if not scores and not trainer.stopped:  # it had ended before
        scores = trainer.evaluate()
    result = dict.fromkeys(_SCORES) | scores
    result |= {"train_log_loss": position.loss, "rows": position.rows, "epochs": position.epoch}
    result["rows_per_second"] = speed
    result["collision_rate"] = trainer.model.dlrm.sparse.collision_rate()
    if store := trainer.team.store:
        traffic = store.traffic()
        sent = map(int, trainer.team.total(list(traffic.values())))
        result |= {"ranks": store.ranks, "sent_bytes": dict(zip(traffic, sent, strict=True))}
    return result


def result_lines(result: dict[str, Any]) -> list[str]:
    lines = [
        f"Trained on {result['rows']:,} rows, at {result['rows_per_second']:,.0f} a second; "
        f"training log loss {result['train_log_loss']:.4f}."
    ]
    if result["log_loss"] is not None:
        lines.append(f"Evaluation: {_scores_line(result)}.")
    if sent := result.get("sent_bytes"):
        near, far = map(output.size, sent.values())
        lines.append(f"For the tables, trainers sent {near} within hosts and {far} between them.")
    rates = [(name, f"{rate:.2%}") for name, rate in result["collision_rate"].items()]
    return lines + (output.grid(("table", "collision rate"), rates) if rates else [])


def predict(
    path: options.StorePath,
    file: Annotated[Path, Argument(metavar="FILE", help="A log, or a folder of them.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write a column `score` to Parquet or CSV.")
    ] = None,
    file_format: options.Format = None,
    encoding: options.Encoding = None,
    at: options.At = None,
    ram: options.Ram = None,
    gpu: options.Gpu = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Print the probability of a click for each row, in order."""
    from embertier import nn
    from embertier.formats.clicks import ClickLog
    from embertier.formats.tabular import files_in
    from embertier.models.click_model import ClickModel

    with reader(path, ram, gpu, threads, at) as store:
        model = ClickModel.described_in(store)
        nn.load(store, model)
        log = ClickLog(files := files_in([file]), model.schema, False, hints(file_format, encoding))
        scores = (np.exp(-np.logaddexp(0, -x.astype(np.float64))) for x, _ in model.logits(log))
        if not out:
            _print_scores(scores, as_json)
            return
        if out.exists() and any(map(out.samefile, files)):
            raise BadValueError(f"{out} is the log itself; write the scores somewhere else")
        rows = _write_scores(scores, out, path)
    output.show(as_json, {"rows": rows}, f"Wrote {rows:,} scores to {out}.")


def _print_scores(batches: Iterable[Array], as_json: bool) -> None:
    opening, between, closing = ('{"scores": [', ", ", "]}\n") if as_json else ("", "\n", "\n")
    done = 0
    for scores in batches:
        sys.stdout.write(between if done else opening)
        sys.stdout.write(between.join(map("{:.9g}".format, scores.tolist())))
        done += len(scores)
    sys.stdout.write(closing if done else (opening + closing).lstrip("\n"))


def _write_scores(batches: Iterable[Array], out: Path, store: Path) -> int:
    import pyarrow as pa

    from embertier.formats.results import writing
    from embertier.formats.tabular import regrouped

    done, schema = 0, pa.schema({"score": pa.float64()})
    with writing(out, schema, store) as write, output.progress("Predicting", "rows") as advance:
        for scores in regrouped(batches, 1 << 17, np.concatenate):
            write([scores])
            advance(done := done + len(scores), None)
    return done
