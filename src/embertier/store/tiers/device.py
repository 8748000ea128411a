"""A GPU's memory and stream, and the copies to and from it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from embertier.errors import BadValueError, missing_extra
from embertier.kernels.layout import Array

try:
    import torch
    import triton  # noqa: F401
except ImportError as error:
    raise missing_extra("the GPU tier", "torch", error) from None


class Device:
    """A CUDA device, or the CPU standing in for one under Triton's interpreter."""

    def __init__(self, name: Any) -> None:
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if name is None:
            name = "cpu" if interpreted else "cuda"
        try:
            self.where = torch.device(name)
        except (RuntimeError, TypeError) as error:
            raise BadValueError(f"device={name!r} is not a device: {error}") from None
        self.real = self.where.type == "cuda"
        if self.real and (self.where.index or 0) < torch.cuda.device_count():
            if self.where.index is None:
                self.where = torch.device("cuda", torch.cuda.current_device())
        elif self.where.type != "cpu" or not interpreted:
            raise BadValueError(f"this machine has no CUDA device {name!r}; give no GPU budget")
        self._stream: Any = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Order this thread's work after all earlier work on the cache, whatever its stream."""
        with torch.inference_mode(False), torch.no_grad():
            if not self.real:
                yield
                return
            with torch.cuda.device(self.where):
                stream = torch.cuda.current_stream()
                if self._stream is not None and self._stream != stream:
                    stream.wait_stream(self._stream)
                self._stream = stream
                yield

    def floats(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.where)

    def pinned(self, size_bytes: int) -> torch.Tensor:
        """Host memory for `send`. PyTorch reuses it only after the copy has ended."""
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=self.real)

    def send(self, pinned: torch.Tensor) -> torch.Tensor:
        return pinned.to(self.where, non_blocking=True)

    def put(self, values: Array | torch.Tensor) -> torch.Tensor:
        """Values on the device, without waiting for it."""
        if isinstance(values, torch.Tensor):
            return values.to(self.where)
        source = torch.from_numpy(np.ascontiguousarray(values))
        return self.send(source.pin_memory()) if self.real else source.clone()

    def get(self, values: torch.Tensor) -> Array:
        """Values on the host, for which this waits."""
        return values.cpu().numpy()
