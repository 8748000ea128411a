"""The GPU tier. Its index, use counts and dirty flags are on the device and nowhere else.

The host learns of a key only when it is missed, dropped or written back.
"""

from embertier.errors import missing_extra

try:
    import torch  # noqa: F401
    import triton  # noqa: F401
except ImportError as error:
    raise missing_extra("the GPU tier", "torch", error) from None
