"""The training loop of a click model on several ranks: in step, or each at its own pace."""

import time
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from embertier import nn
from embertier.distributed import ElasticAverage
from embertier.distributed.messages import Mail
from embertier.models.trainer import Batches, Report, Trainer
from embertier.nn.handles import is_handle

_ROUND_STEPS = 128  # after so many, asynchronous trainers meet to see whether to save


def in_parallel(model: torch.nn.Module, group: Any) -> DistributedDataParallel:
    """DDP, for a model whose buffers never change."""
    ignored = [name for name, weight in model.named_parameters() if is_handle(weight)]
    ignored += [name for name, _ in model.named_buffers()]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)


class InStep(Trainer):
    """Each trainer takes a part of every batch."""

    def _prepare(self) -> None:
        assert self.team.store
        if self.team.size > 1:
            self._learner.forward = in_parallel(self.model, self.team.store.trainer_group)
        self._learner.scale *= self.team.size  # since gradients are averaged

    def _until_save(self, batches: Batches, save_every: int | None, report: Report) -> bool:
        position = self.position
        assert self.team.store
        for batch in batches:
            with self.team.store._backend.ranks.guarded():  # DDP knows no error of ours
                loss = self._learner.step(batch)
            local = len(batch.labels), loss, self.stop, time.monotonic() > self._save_at
            rows, loss, stop, due = self.team.total(local).tolist()
            position.batches += 1
            position.add(int(rows), loss)
            report(position)
            self.stopped = bool(stop)
            if stop or (not position.batches % save_every if save_every else due):
                return True
        return False


class Asynchronous(Trainer):
    """Each trainer takes the next whole batch when it is free, so a slow one takes fewer."""

    def _prepare(self) -> None:
        assert self.team.store
        self._average = ElasticAverage(self.team.store, self.model)

    def _ahead(self, read: Batches) -> Batches:
        self._passed = self.position.batches  # of the log's batches, by this rank's reader
        return read

    def _taken(self, batches: Batches, end: int) -> Batches:
        assert self.team.store
        calls, position = self.team.store._backend.calls, self.position
        counter = f"{position.epoch} {position.batches}"
        mail = Mail([None] * (calls.ranks.size - 1) + [[counter, position.batches, end]])
        while (number := calls.ask("take", mail).messages[-1]) < end:
            batch = next(islice(batches, number - self._passed, None), None)
            self._passed = number + 1
            if batch is None:
                return
            yield batch

    def _until_save(self, batches: Batches, save_every: int | None, report: Report) -> bool:
        position, steps = self.position, save_every or _ROUND_STEPS
        while True:
            sums = np.zeros(3)
            taken = self._taken(batches, position.batches + steps)
            for batch in nn.lookahead(taken, self.model, 1, keys=self.model.keys_in):
                sums += 1, len(batch.labels), self._learner.step(batch)
                self._average.step()
            local = *sums, self.stop, time.monotonic() > self._save_at
            done, rows, loss, stop, due = self.team.total(local).tolist()
            position.batches, self.stopped = position.batches + int(done), bool(stop)
            if done:
                position.add(int(rows), loss)
                report(position)
            if done < steps or stop or due or save_every:
                self._average.settle()
                return bool(done == steps)
