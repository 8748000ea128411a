"""The arrays that kernels take. A kernel's annotations are the one signature that it is built for.

All are contiguous and writable. Others are written out, as in `Annotated[Array, np.int32, 1]`.
"""

from typing import Annotated

import numpy as np

from embertier.kernels.layout import Array

Ints1D = Annotated[Array, np.int64, 1]
Ints2D = Annotated[Array, np.int64, 2]
Floats1D = Annotated[Array, np.float32, 1]
Floats2D = Annotated[Array, np.float32, 2]
Floats3D = Annotated[Array, np.float32, 3]
Bytes1D = Annotated[Array, np.uint8, 1]
Bytes2D = Annotated[Array, np.uint8, 2]
Bools1D = Annotated[Array, np.bool_, 1]

# Those of search.
Codes = Annotated[Array, np.int8, 2]
Blocks = Annotated[Array, np.uint8, 4]
HitArrays = tuple[Ints2D, Floats2D, Ints1D]  # keys, scores and counts
