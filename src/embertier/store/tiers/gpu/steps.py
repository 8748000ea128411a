"""An optimizer's step on the device. Rows that the cache lacks come there for it, and go back."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from embertier.kernels.gpu import layout, optimize, terms
from embertier.kernels.gpu.launch import Shape
from embertier.kernels.gpu.probe import Asked, probe
from embertier.kernels.gpu.transfer import send
from embertier.store.tiers.column import Change
from embertier.store.tiers.gpu.cache import GpuCache
from embertier.store.tiers.gpu.passes import Listed
from embertier.store.tiers.tier import PreparedStep, RowUpdate

_RULE = 2  # its place in `RowUpdate.rule`
_compiled: set[Any] = set()


def _job(update: RowUpdate | None) -> tuple[float, ...]:
    if update is None:
        return (0,) * len(layout.JOB.names or ())
    dim, _, _, state, seen, now, salt, *numbers, decay = update.rule
    return update.column.number, update.column.dtype, dim, state, seen, decay, *numbers, now, salt


class _Launch:
    """The updates of one rule for the parts of some terms, which are found in the cache again."""

    def __init__(
        self,
        cache: GpuCache,
        parts: Sequence[RowUpdate | None],
        shape: Shape,
        listed: terms.Terms,
        status: Any,
    ) -> None:
        self._cache, self._terms, self.status = cache, listed, status
        some = next(filter(None, parts))
        self.columns = [(part or some).column for part in parts]
        jobs = np.array(list(map(_job, parts)), layout.JOB)
        self._constants = optimize.constants(shape, int(some.rule[_RULE]), jobs)
        (self._jobs,) = send(cache.device.where, jobs)
        asked = Asked(listed.keys, len(listed.keys), self._jobs, listed.parts, status)
        self._slots, self._listed = probe(cache.arena.index, asked, False, -1)

    def update_uncached(self, count: int) -> list[Change]:
        cache = self._cache
        if not (missed := cache.missed(self.columns, self._listed, count)):
            return []
        cache.was_missed = True
        missed.read(cache.device, cache.ram, counts=False)
        staged = missed.send(cache.device, self._slots)
        optimize.step(staged, self._slots, self._jobs, self._terms, True, self._constants)
        changes, memory = [], cache.device.get(staged).view(np.uint8)
        for column, keys, _, found, _, starts in missed.lots:
            rows = memory[starts[0] :][: len(keys) * layout.padded(column.width)]
            rows = rows.reshape(len(keys), -1)[found, : column.width]
            picks = np.arange(len(rows))
            changes.append(Change(column, keys[found], rows, picks, 0, is_uncached=True))
        return changes

    def compile(self) -> None:
        """Since that can fail, it comes before any row changes."""
        kind = self._cache.device.where, self._terms.scales is None, *self._constants.values()
        if kind not in _compiled:
            self._run(self._slots[:0])
            _compiled.add(kind)

    def run(self) -> None:
        for region in filter(None, map(self._cache.arena.region_of.get, self.columns)):
            region.is_dirty = True
        self._run(self._slots)

    def _run(self, slots: Any) -> None:
        words = self._cache.arena.words
        optimize.step(words, slots, self._jobs, self._terms, False, self._constants)


def _of_listed(cache: GpuCache, listed: Listed, parts: dict[int, RowUpdate]) -> _Launch:
    status = listed.status
    if listed.is_counted_in:
        (status := status.clone())[layout.MISSES].zero_()
    listed.is_counted_in, every = True, list(map(parts.get, range(len(listed.forms))))
    return _Launch(cache, every, listed.shape, listed.terms, status)


def _of_sums(cache: GpuCache, updates: Sequence[RowUpdate]) -> _Launch:
    put, shape = cache.device.put, Shape.of(update.column.form for update in updates)
    keys = [update.gradients.keys for update in updates]
    on_host = all(isinstance(part, np.ndarray) for part in keys)
    joined = put(np.concatenate(keys)) if on_host else torch.cat(list(map(put, keys)))
    given = np.array([[*map(len, keys)], [update.column.dim for update in updates]])
    sizes, status = send(cache.device.where, given, np.zeros(layout.REST, np.int32))
    listed = terms.of_sums(joined, [put(update.gradients.values) for update in updates], *sizes)
    return _Launch(cache, updates, shape, listed, status)


def prepare(cache: GpuCache, updates: Sequence[RowUpdate]) -> PreparedStep | None:
    """As in the tiers' `Cache`. If all rows are cached, this waits for the device once."""
    unsummed = defaultdict[tuple[Listed, float], dict[int, RowUpdate]](dict)
    summed, below = defaultdict[float, list[RowUpdate]](list), []
    for update in updates:
        if not update.column.placement.gpu:
            below.append(update)
        elif (waiting := update.gradients.unsummed) is not None:
            unsummed[waiting[0], update.rule[_RULE]].update(dict.fromkeys(waiting[1], update))
        else:
            summed[update.rule[_RULE]].append(update)
    with cache.turn():
        launches = [_of_listed(cache, listed, parts) for (listed, _), parts in unsummed.items()]
        launches += [_of_sums(cache, alike) for alike in summed.values()]
        uncached: list[Change] = []
        if launches:
            statuses = [launch.status for launch in launches]
            joined = torch.cat(statuses) if len(statuses) > 1 else statuses[0]
            counts, doubts = cache.device.get(joined).reshape(-1, layout.REST).T
            if doubts.any():
                return None
            for launch, count in zip(launches, counts.tolist(), strict=True):
                launch.compile()
                uncached += launch.update_uncached(count)
    on_host = cache.ram.prepare_step(below)

    def run() -> None:
        on_host.run()
        with cache.turn():
            for launch in launches:
                launch.run()
            cache.arena.tick += 1

    return PreparedStep(uncached + on_host.uncached, run)
