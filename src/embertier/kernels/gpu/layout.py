"""The bytes of the cache on a device, and of the descriptions that its kernels are given.

The *arena* begins with the index and the sketch, and regions of equal slots follow. A row is named
by its byte offset in the arena, and its 16 bytes of *header* lie just before it:

    key: int64    uses: int32    tag: int32

A tag has the column, which is 0 in a free slot, then DIRTY, and in its high half the tick of the
tier's clock until which the row is held for a step.

The index has buckets of WAYS int64 cells. A cell is 0, or a fingerprint of the key above its row's
offset / 16. Each bucket also has an int32 *mark*: a bit for each cell that is taken, and above
those the number of entries that found it full and went on. A probe ends at a bucket with none.
"""

import numpy as np

HEADER_BYTES = ALIGN_BYTES = 16
USES, TAG = 2, 3  # words of a header
DIRTY = 1 << 15
WAYS = 8
BUCKET_ROWS = 16 / 3  # so that the index is two thirds full at most
BUCKET_BYTES = 8 * WAYS + 4
SKETCH_BYTES = 4  # for each slot; a counter is a byte
ENTRY_BYTES = HEADER_BYTES + 13 + SKETCH_BYTES  # what a row takes beside its own bytes

# Beside MISS and ABSENT, a probe gives this to a key that is to be passed over. A slot above it is
# a row in the arena, and a negative one is -1 - the offset of a row that was staged by the host.
SKIP = 2

# A call has *parts*, which are tables or features, and a record for each. `start` is a part's place
# in a pooled row, and `default` has the bits of a float32.
FORM = np.dtype([(n, np.int32) for n in ("column", "dtype", "dim", "default", "mean", "start")])
# In a lookup, a part's first key is number `first` of the call, and key i of the call lies at
# `shift + i` from the first part's. Its first program is `program`, and its rows begin at `out`.
SPAN = np.dtype([(n, np.int64) for n in ("first", "shift", "program", "out")])
# A feature's keys lie among the `count` from `base` on. Its offsets begin at `at`; or, if `length`
# is not negative, each bag has so many. If it `opens`, they start at 0, and if it `closes`, they
# end at `count`.
FEATURE = np.dtype([(n, np.int32) for n in ("base", "count", "at", "length", "opens", "closes")])
# An optimizer's work on a part, with the fields of the CPU's job. Column 0 leaves it alone.
JOB = np.dtype(
    [(n, np.int32) for n in ("column", "dtype", "dim", "state", "seen")]
    + [(n, np.float32) for n in ("decay", "rate", "eps", "first", "second")]
    + [("now", np.int64), ("salt", np.int64)]
)
# A call's status is int32: the number of misses, whether its input is bad, and then anything else.
MISSES, BAD, REST = range(3)


def padded(width: int) -> int:
    """The bytes that a row takes in a slot, or when it is staged."""
    return -(-width // ALIGN_BYTES) * ALIGN_BYTES
