"""The byte layouts that CPU kernels, GPU kernels and the store agree on."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

# Rows.
DTYPES = ("float32", "float16", "bfloat16", "int8", "int4")
FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 = range(5)
MAX_DIM = 4096
MAX_WIDTH = 1 << 16  # bytes of a row with its training state
INFINITY_BITS = 0x7F800000  # of a float32; a NaN has them all too


def row_bytes(dtype: int, dim: int) -> int:
    """The stored width of a row: values, then any scale and bias, padded to whole words."""
    exact = (4 * dim, 2 * dim, 2 * dim, dim + 8, (dim + 1) // 2 + 4)[dtype]
    return (exact + 3) // 4 * 4


# Optimizers, by the name of their field of state.
RULES = ("sgd", "adagrad", "rowwise_adagrad", "adam", "adam")
SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM, ADAMW = range(5)
LARGEST = (3.4028234663852886e38, 65504.0, 3.3895313892515355e38)  # of each float dtype
MAX_GRADIENT = 2.0**56  # the squares of a row of larger ones could overflow
# Stochastic rounding draws `noise(row's seed + j * NOISE_STEP)` for value j, in 32 bits.
NOISE_STEP, NOISE_MIX_A, NOISE_MIX_B = 0x61C88647, 0x21F0AAAD, 0x735A2D97


def state_bytes(rule: int, dim: int) -> int:
    return (0, 4 * dim, 4, 8 * dim, 8 * dim)[rule]


# The RAM tier's index is an array of 64-byte buckets: four keys, then one word for each.
WAYS = 4
BUCKET_BYTES = 64
SKETCH_BYTES = 16  # of frequency sketch for each bucket

# The fields of an entry's word.
SLOT_MASK = (1 << 38) - 1  # the row's offset in the arena, in units of SLOT_UNIT
SLOT_UNIT = 8
COLUMN_SHIFT = 38
MAX_COLUMNS = (1 << 13) - 1
COLUMN_MASK = MAX_COLUMNS << COLUMN_SHIFT  # 0 marks an empty way
WANTED = 1 << 51  # about to be used, so only a write may evict it; ageing clears this
DIRTY = 1 << 52  # newer than the tier below, so it cannot be evicted
GONE = 1 << 53  # a dirty deletion, which has no slot
PINNED = 1 << 54
MOVING = 1 << 55  # set only during a rehash
COUNT_SHIFT = 56
MAX_COUNT = 15
COUNT_MASK = MAX_COUNT << COUNT_SHIFT
# The top bits of a bucket's first word count the entries that found it full and went on to the
# next. A probe stops at a bucket with none.
PASSED_SHIFT = 60
MAX_PASSED = 15
ENTRY_MASK = (1 << PASSED_SHIFT) - 1

# The cache hash: ((x ^ x >> 32) * CACHE_MIX_B) with x = (key + column * CACHE_SALT) * CACHE_MIX_A.
# It shares nothing with the segment order, so rows read in that order spread over the index.
# With column 0 it is also part of the stored format of a search index.
CACHE_SALT = 0x2545F4914F6CDD1D
CACHE_MIX_A = 0x5851F42D4C957F2D
CACHE_MIX_B = 0x369DEA0F31A53F85

# What a probe reports in place of a row's address.
MISS = 0  # ask the next tier
ABSENT = 1  # the key has no row

# A key's hash, its place in segments, is MurmurHash3's finaliser, which has these factors.
ORDER_A, ORDER_B = 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53

# A segment's record: key, stamp (commit * 2 + tombstone), row, CRC32C.
RECORD_HEAD = 16
RECORD_EXTRA = 20

# A search index holds int8 codes in blocks of LANES rows: for each four values, the four bytes of
# each row in turn, with 128 added. A row's *position* is its block * LANES + its lane.
LANES = 64
# Scales and norms are stored times this, so that no score overflows.
SHRINK = 2.0**-20
