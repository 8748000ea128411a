"""Pooling rows for a model.

Bags go feature by feature, as TorchRec's do, and their pooled rows are [batch, features, dim]. Key
i of the bags has row inverse[i], and rows are numbered in order of first appearance. `weights` is
float32, and empty for none.
"""

from collections.abc import Callable

import numpy as np

from embertier.kernels.cpu import vector
from embertier.kernels.cpu.ahead import AHEAD, ask_for_starts
from embertier.kernels.cpu.arrays import Floats1D, Floats3D, Ints1D
from embertier.kernels.cpu.decode import form_of, is_streamed, pool_bag
from embertier.kernels.cpu.jit import kernel_per_dtype
from embertier.kernels.cpu.machine import address_of, at, keep_loops_rolled
from embertier.kernels.cpu.parallel import share


@kernel_per_dtype
def pool(dtype: int) -> Callable[..., int]:
    def run(
        threads: int,
        start: int,
        stop: int,
        job: Ints1D,
        rows: Ints1D,
        inverse: Ints1D,
        sources: Ints1D,
        offsets: Ints1D,
        weights: Floats1D,
        mean: bool,
        all_found: bool,
        out: Floats3D,
    ) -> int:
        """A shared kernel over the samples, since one feature may have most of the keys.

        `rows` has addresses, and `sources` is scratch.
        """
        if threads:
            return int(share())
        keep_loops_rolled()
        size, features, dim = out.shape
        form, scales = form_of(job), address_of(weights) if len(weights) else 0
        addresses, found = at(address_of(sources), np.int64), at(address_of(rows), np.int64)
        streamed = is_streamed(address_of(out), dim, out.size)
        for feature in range(features):
            cuts = at(address_of(offsets) + 8 * feature * size, np.int64)
            ready, end = cuts[start], cuts[stop]
            for sample in range(start, stop):
                if ready < min(cuts[sample + 1] + AHEAD, end):
                    horizon = min(max(cuts[sample + 1], ready) + AHEAD, end)
                    for i in range(ready, horizon):
                        addresses[i] = found[inverse[i]]
                    ask_for_starts(address_of(sources), ready, horizon)
                    ready = horizon
                target = address_of(out) + 4 * dim * (sample * features + feature)
                span = cuts[sample], cuts[sample + 1], end
                members = (address_of(sources), scales, *span, mean, all_found)
                pool_bag(dtype, form, members, target, streamed)
        if streamed:
            vector.end_streaming()
        return 0

    return run
