"""How far a search must look for a recall, measured on sample queries against exact answers.

Each true neighbour is found if z is at least some value, which follows from its list and block. So
one exact search gives the whole curve: z is a quantile of those values.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np

from embertier.kernels.cpu import scan
from embertier.kernels.layout import LANES, Array
from embertier.search import exhaustive, query, signs
from embertier.search.part import blocks_for
from embertier.search.view import Eligible, View, count_bits, is_listed

EVERYTHING = 1e9  # the z at which only norms rule blocks out, which is exact
LEAST_K = 1024  # that any calibration measures directly
_MISSES = (0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5)
_RESCORED_K = 256  # up to here, exact scores cost little
_THINNINGS = 1, 16, 256  # deeper hits are measured among so many times fewer rows
_STEP_QUERIES, _MOST_CELLS = 64, 1 << 18
_LEAST_BAND, _MOST_BAND = 0.02, 10.0
_FLOOD = 4  # room for so many times the rows fills with more close calls than one pass would read


def _between(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    """`np.interp` for one x, at a tenth of its cost."""
    i = bisect_left(xs, x)
    if not 0 < i < len(xs):
        return ys[-1 if i else 0]
    return ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) / (xs[i] - xs[i - 1])


@dataclass(frozen=True)
class Calibration:
    ks: list[int]
    z: list[list[float]]  # for each k, at each share of misses
    losses: list[float]  # for each k, the share that int8 scores alone would miss
    band: float  # the share of the worst int8 error that nearly all stay within
    # For signs, in its place: for each of the first ks, the band at each share of misses.
    bands: list[list[float]] = field(default_factory=list)

    def band_for(self, k: int, recall: float) -> float:
        if recall == 1 or not self.ks:
            return 1.0
        if self.bands:
            above = min(bisect_left(self.ks, k), len(self.bands) - 1)
            curves, miss = self.bands[above - (self.ks[above] > k) : above + 1], (1 - recall) / 2
            least = 1.0 if miss < _MISSES[0] else _LEAST_BAND
            return max(least, *(_between(miss, _MISSES, curve) for curve in curves))
        return self.band if k <= _RESCORED_K or 3 * self._loss(k) > 1 - recall else 0.0

    def z_for(self, k: int, recall: float, eligible: Eligible) -> float:
        """The best k of a fair sample lie as deep as the best k / its share of all rows."""
        if is_listed(eligible.bits):
            return EVERYTHING
        miss = 1 - recall - (0 if self.band_for(k, recall) else self._loss(k))
        miss /= 2 if self.bands else 1  # the band may miss the other half
        if miss < _MISSES[0] or not self.ks or eligible.rows <= 2 * k:
            return EVERYTHING
        depth = k / eligible.share if eligible.is_fair else k
        above = min(bisect_left(self.ks, depth), len(self.ks) - 1)
        curves = self.z[above - (self.ks[above] > depth) : above + 1]
        z = max(_between(miss, _MISSES, curve) for curve in curves)
        if not eligible.is_fair or depth > self.ks[-1]:
            # A filter can leave lists that say nothing. This z is enough even then.
            z = max(z, -NormalDist().inv_cdf(miss * k / eligible.rows))
        return z

    def _loss(self, k: int) -> float:
        return _between(k, self.ks, self.losses)


UNKNOWN = Calibration([], [], [], 1.0)


def measure(
    view: View,
    fetch: query.Fetch,
    vectors: Array,
    k: int,
    check: Callable[[], None],
    kinds: Array | None = None,
    own_rows: Array | None = None,
) -> Calibration:
    """On a view with no delta. It holds for each of the `kinds` that the queries are of.

    A query that is a row has its position in `own_rows`, and skips it. The others have -1.
    """
    useful, has_signs = vectors.any(axis=1), view.base.shape.bits == 1
    if view.rows < 4 or view.base.shape.lists == 1 or not useful.any():
        return UNKNOWN
    kinds = (np.zeros(len(vectors)) if kinds is None else kinds)[useful]
    vectors, own_rows = vectors[useful], None if own_rows is None else own_rows[useful]
    needs, losses, bands = (defaultdict[int, list[Array]](list) for _ in range(3))
    errors = [1 / 80]
    random = np.random.default_rng(0)
    most = max(1 << (k - 1).bit_length(), LEAST_K)
    for thinning in _THINNINGS:
        mask, done = view.alive.copy(), max(needs, default=0)
        for _ in range(thinning.bit_length() - 1):
            mask &= np.frombuffer(random.bytes(mask.nbytes), np.int64)
        k = min(most, count_bits(mask) // 2)
        ks = [1 << i for i in range(k.bit_length()) if thinning << i > done]
        step = min(max(_MOST_CELLS // most, 1), len(vectors) if has_signs else _STEP_QUERIES)
        for start in range(0, len(vectors) if ks else 0, step):
            check()
            piece = slice(start, start + step)
            skipped = None if own_rows is None else own_rows[piece]
            trial = _Trial(view, mask, fetch, vectors[piece], ks[-1], skipped, check)
            errors.append(1.0 if has_signs else trial.error())
            for depth in ks:
                needs[depth * thinning].append(trial.needs(depth))
                losses[depth * thinning].append(trial.lost(depth))
                if has_signs and thinning == 1:
                    bands[depth].append(trial.bands(depth))

    def safest(by_k: dict[int, list[Array]], sum_up: Callable[[Array], Any]) -> list[Any]:
        wholes, each = map(np.concatenate, by_k.values()), np.unique(kinds)
        return [np.max([sum_up(of[kinds == kind]) for kind in each], 0).tolist() for of in wholes]

    z, lost = safest(needs, partial(_curve, unsure=6)), safest(losses, np.mean)
    band = min(1.25 * max(errors), 1.0)
    return Calibration(list(needs), z, lost, band, safest(bands, partial(_curve, unsure=1)))


def _curve(needs: Array, unsure: float) -> Array:
    """A small sample may have been lucky, so it must miss one standard error fewer.

    Where it is too small for that, at least `unsure` is needed.
    """
    cases = len(needs) * min(needs.shape[1], 4)  # a query's neighbours are far from independent
    shares = np.array([1 - miss + math.sqrt(miss * (1 - miss) / cases) for miss in _MISSES])
    z = np.quantile(needs, shares.clip(max=1), method="higher").clip(-10, EVERYTHING)
    return np.asarray(np.where(shares < 1, z, np.maximum(z, unsure)))


class _Trial:
    """Some queries' true neighbours, beside those by the index's estimates alone."""

    def __init__(
        self,
        view: View,
        mask: Array,
        fetch: query.Fetch,
        vectors: Array,
        k: int,
        own_rows: Array | None,
        check: Callable[[], None],
    ) -> None:
        size, base = len(vectors), view.base
        self._true, self._rough = query.Found.nothing(size, k), query.Found.nothing(size, k)
        z, which = np.full(size, EVERYTHING), np.zeros(size, np.int64)
        task = query.Task(vectors, k, z, 1.0, [mask], which)
        if own_rows is not None:
            task.excluded, task.cuts = own_rows[own_rows >= 0], np.cumsum([0, *(own_rows >= 0)])
        # Where a flood of rows ties at the cut, each query would read all of them for itself.
        given = np.arange(size), _FLOOD * count_bits(mask)
        has_signs = base.shape.bits == 1
        flooded = given[0] if has_signs else query.run(view, task, fetch, self._true, *given)
        if len(flooded):
            exhaustive.run(view, task, fetch, self._true, flooded, check)
        query.run(view, replace(task, band=0.0), fetch, self._rough, *given)
        self._queries, self._codes = query.prepared(vectors, view.unit, 1.0)
        means = np.empty((size, blocks_for(base.shape.lists) * LANES), np.float32)
        scan.orient(base.address, self._queries, means)
        positions = base.locate(self._true.keys.reshape(-1)).reshape(size, k)
        self._products = np.empty((size, k * has_signs), np.float32)
        if has_signs:
            _tables = signs.prepare(base, self._queries, self._codes, 1.0)
            scan.estimate(base.address, self._queries, positions, self._products)
            self._rough_scales = base.scales[base.locate(self._rough.keys.ravel())].reshape(size, k)
        lists = np.searchsorted(base.starts, positions // LANES, "right") - 1
        self._means = np.take_along_axis(means, lists, 1)
        self._deviations = self._of("deviation") * base.spans[0, lists]
        self._deviations += scan.LEAST_DEVIATION * self._of("length")
        self._norms, self._scales = base.norms[positions // LANES], base.scales[positions]
        self._scores = self._true.scores / self._of("unit")
        # Where each true neighbour stands among the rough ones, or k. In a flood, all are lost.
        self._places = np.full((size, k), k)
        for i in np.flatnonzero(self._rough.counts):
            true, rough = self._true.keys[i], self._rough.keys[i]
            _, here, there = np.intersect1d(true, rough, assume_unique=True, return_indices=True)
            self._places[i, here] = there

    def _of(self, field: str) -> Array:
        return np.expand_dims(self._queries[field], 1)

    def needs(self, k: int) -> Array:
        """The least z that finds each of the best k."""
        cut = self._scores[:, k - 1 : k]
        norms = np.where(cut > 0, self._norms[:, :k, 0], self._norms[:, :k, 1])
        means, deviations = self._means[:, :k], self._deviations[:, :k]
        with np.errstate(all="ignore"):
            z = (np.where(norms > 0, cut / norms, -np.inf) - means) / deviations
        return np.asarray(np.nan_to_num(z, nan=EVERYTHING, posinf=EVERYTHING, neginf=-EVERYTHING))

    def bands(self, k: int) -> Array:
        """The least band of signs that keeps each of the best k.

        It must also bring the threshold down to their true cut, which is what `needs` goes by.
        """
        cut, scales = self._scores[:, k - 1 : k], self._scales[:, :k]
        rivals = np.quantile(self._rough_scales[:, :k], 0.25, axis=1, keepdims=True)
        with np.errstate(all="ignore"):
            excesses = np.nan_to_num(
                (self._rough.scores / self._of("unit") - cut) / self._rough_scales
            )
            to_cut = np.partition(excesses, -k)[:, -k, None]
            to_keep = (cut + to_cut * rivals - self._products[:, :k] * scales) / (scales + rivals)
            bands = np.maximum(to_keep, to_cut) / self._of("sign_slack")
        return np.asarray(np.nan_to_num(bands, nan=0, neginf=0).clip(0, _MOST_BAND))

    def lost(self, k: int) -> Array:
        """For each query, the share of its neighbours that the estimates put past k."""
        return np.asarray((self._places[:, :k] >= k).mean(1))

    def error(self) -> float:
        """What share of the worst error nearly all int8 scores stay within."""
        k = self._places.shape[1]
        rough = np.take_along_axis(self._rough.scores, np.minimum(self._places, k - 1), 1)
        with np.errstate(all="ignore"):
            gaps = np.abs(rough / self._of("unit") - self._scores)
            shares = np.nan_to_num(gaps / (self._scales * self._of("slack")), posinf=1)
        if 2 * np.count_nonzero(self._places < k) < self._places.size:
            return 1.0  # too few are left to tell
        return float(np.quantile(shares[self._places < k], 0.999))
