"""The training loop of a click model: its steps, its checkpoints and its place in the data."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass

import torch

from embertier import nn, optim
from embertier.api.store import Store
from embertier.errors import Error
from embertier.formats.clicks import ClickLog, Clicks
from embertier.formats.names import CLICK_MODEL
from embertier.models.click_model import ClickModel
from embertier.models.saving import next_save
from embertier.models.team import Team
from embertier.nn.handles import is_handle

BEST_TAG = "best"
Batches = Iterator[Clicks]
Scores = dict[str, float | None]


@dataclass
class Position:
    data: list[int]  # the files' fingerprints
    data_bytes: int
    epochs: int  # to do
    epoch: int = 0  # those that have ended
    batches: int = 0  # done in this epoch
    rows: int = 0  # in all
    epoch_rows: int = 0
    loss: float = 0.0  # the mean over `epoch_rows`
    best_loss: float | None = None  # on the evaluation data

    def add(self, rows: int, total_loss: float) -> None:
        self.rows, self.epoch_rows = self.rows + rows, self.epoch_rows + rows
        self.loss += (total_loss - rows * self.loss) / self.epoch_rows


Report = Callable[[Position], None]


class Learner:
    def __init__(self, model: ClickModel) -> None:
        self.model, self.scale = model, 1 / model.settings.batch_size
        self.forward: Callable[[Clicks], torch.Tensor] = model
        dense = [parameter for parameter in model.parameters() if not is_handle(parameter)]
        self.optimizer = optim.Combined(
            optim.RowwiseAdagrad(model, model.settings.lr),
            torch.optim.Adam(dense, model.settings.dense_lr, fused=True),
        )

    def twin(self, store: Store) -> "Learner":
        """A learner with gradients of its own, which updates these very weights."""
        twin = ClickModel(store, self.model.schema, self.model.settings)
        for tensors in (ClickModel.parameters, ClickModel.buffers):
            for tensor, shared in zip(tensors(twin), tensors(self.model), strict=True):
                tensor.data = shared.data
        return Learner(twin)

    def step(self, batch: Clicks) -> float:
        """Returns the sum of the batch's losses."""
        logits = self.forward(batch)
        labels = torch.from_numpy(batch.labels).to(logits.device)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        if not loss.isfinite():
            raise Error("the loss is no longer finite; lower --lr or --dense-lr")
        # A short last batch counts for as little as it holds.
        (loss * self.scale).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


class Trainer:
    """Set `stop` at any time, and `run` saves and returns after the step in progress."""

    def __init__(
        self,
        store: Store,
        model: ClickModel,
        log: ClickLog,
        evaluation: ClickLog | None,
        position: Position,
        resume: bool,
    ) -> None:
        self.model, self.position = model, position
        self.stop = self.stopped = False  # as asked here, and as all ranks have agreed
        self.team = Team(store)
        self.seconds = 0.0  # spent on steps
        self._store, self._log, self._evaluation = store, log, evaluation
        self._learner, self._twins = Learner(model), list[Learner]()
        if resume:
            nn.load(store, model, self._learner.optimizer)
        self._taking = threading.Lock()
        self._save_at, self._launch = next_save(time.monotonic()), self.team.launch()
        self._prepare()

    def _prepare(self) -> None:
        pass

    def _read(self, size: int, seed: tuple[int, int]) -> Generator[Clicks, None, None]:
        """Every rank reads all of a log, so that no batch depends on their number."""
        part = slice if self.team.is_asynchronous else self.team.part
        return self._log.batches(size, seed, self.position.batches, part)

    def _ahead(self, read: Batches) -> Batches:
        return nn.lookahead(read, self.model, keys=self.model.keys_in)

    def evaluate(self) -> Scores:
        return self.model.evaluate(self._evaluation, self.team) if self._evaluation else {}

    def run(self, threads: int, save_every: int | None, report: Report) -> Iterator[Scores]:
        """Train until the last epoch has ended, and give the evaluation after each."""
        position, settings = self.position, self.model.settings
        self._twins = [self._learner.twin(self._store) for _ in range(threads - 1)]
        while position.epoch < position.epochs:
            if not position.batches:
                position.epoch_rows, position.loss = 0, 0.0
            size, seed = settings.batch_size, (settings.seed % 2**64, position.epoch)
            with closing(self._read(size, seed)) as read:
                self.model.train()
                batches = self._ahead(read)
                while True:
                    began = time.perf_counter()
                    goes_on = self._until_save(batches, save_every, report)
                    self.seconds += time.perf_counter() - began
                    if not goes_on:
                        break
                    self._save()
                    if self.stopped:
                        return
            position.epoch, position.batches = position.epoch + 1, 0
            yield self._end_epoch()

    def _end_epoch(self) -> Scores:
        position = self.position
        try:
            scores = self.evaluate()
        except Error:
            self._save()  # a bad row there must not cost the epoch
            raise
        loss, tag = scores.get("log_loss"), None
        if loss is not None and (position.best_loss is None or loss < position.best_loss):
            position.best_loss, tag = loss, BEST_TAG
        self._save(tag)
        return scores

    def _until_save(self, batches: Batches, save_every: int | None, report: Report) -> bool:
        """Whether the epoch goes on. With several learners, none waits for another's step."""
        position, first, ended = self.position, self.position.batches, False

        def is_due() -> bool:
            if save_every:
                return position.batches > first and not position.batches % save_every
            return time.monotonic() > self._save_at

        def work(learner: Learner) -> None:
            nonlocal ended
            try:
                while True:
                    with self._taking:
                        if ended or self.stop or is_due():
                            return
                        if (batch := next(batches, None)) is None:
                            ended = True
                            return
                        position.batches += 1
                    loss = learner.step(batch)
                    with self._taking:
                        position.add(len(batch.labels), loss)
                        report(position)
            except BaseException:
                ended = True
                raise

        cores, threads = torch.get_num_threads(), 1 + len(self._twins)
        torch.set_num_threads(max(cores // threads, 1))
        try:
            with ThreadPoolExecutor(threads, "embertier-trainer") as pool:
                others = [pool.submit(work, twin) for twin in self._twins]
                work(self._learner)
        finally:
            torch.set_num_threads(cores)
        for other in others:
            other.result()
        self.stopped = self.stop
        return not ended

    def _save(self, tag: str | None = None) -> None:
        run = self.model.description() | {"position": asdict(self.position), "launch": self._launch}
        began, meta = time.monotonic(), {**self._store.meta, CLICK_MODEL: run}
        nn.save(self._store, self.model, self._learner.optimizer, tag=tag, meta=meta)
        self._save_at = next_save(began)
