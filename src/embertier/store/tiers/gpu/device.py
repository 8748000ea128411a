"""A GPU, the order of the work on its cache, and the copies to and from it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from embertier.errors import BadValueError
from embertier.kernels.gpu.transfer import send
from embertier.kernels.layout import Array


class Device:
    """A CUDA device, or the CPU standing in for one under Triton's interpreter."""

    def __init__(self, name: Any) -> None:
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if name is None:
            name = "cpu" if interpreted and not torch.cuda.is_available() else "cuda"
        try:
            self.where = torch.device(name)
        except (RuntimeError, TypeError) as error:
            raise BadValueError(f"device={name!r} is not a device: {error}") from None
        self.real = self.where.type == "cuda"
        if self.real and (self.where.index or 0) < torch.cuda.device_count():
            if self.where.index is None:
                self.where = torch.device("cuda", torch.cuda.current_device())
        elif self.where.type != "cpu" or not interpreted:
            count = torch.cuda.device_count()
            cure = f"choose one of cuda:0 to cuda:{count - 1}, or " * bool(count)
            raise BadValueError(
                f"this machine has no CUDA device {name!r} for torch {torch.__version__}; "
                f"{cure}give no GPU budget"
            )
        self._side: Any = None
        self._ends: dict[Any, Any] = {}  # for each stream, the end of work that none has waited for

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Order this thread's work after all earlier work on the cache, whatever its stream.

        The caller has the cache to itself. Only the device waits, and not the host.
        """
        with torch.inference_mode(False), torch.no_grad():
            if not self.real:
                yield
                return
            with torch.cuda.device(self.where):
                stream = torch.cuda.current_stream()
                while self._ends:
                    other, end = self._ends.popitem()
                    if other != stream:
                        stream.wait_event(end)
                try:
                    yield
                finally:
                    self._ends[stream] = stream.record_event()

    def mark(self) -> Any:
        """The end of the work that this thread has given the device so far."""
        return torch.cuda.current_stream(self.where).record_event() if self.real else None

    def aside(self, after: Any) -> AbstractContextManager[object]:
        """Work on the tier's own stream, from a `mark` on if one is given."""
        if not self.real:
            return nullcontext()
        self._side = self._side or torch.cuda.Stream(self.where)
        if after is not None:
            self._side.wait_event(after)
        return self._on(self._side)

    @contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        with torch.cuda.device(self.where), torch.cuda.stream(stream):
            yield

    def borrow(self, values: torch.Tensor) -> None:
        """Keep another stream's memory from being reused before this one is done with it."""
        if self.real:
            values.record_stream(torch.cuda.current_stream(self.where))

    def floats(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.where)

    def put(self, values: Array | torch.Tensor) -> torch.Tensor:
        """Values on the device, without waiting for it."""
        if isinstance(values, torch.Tensor):
            return values.to(self.where)
        sent: torch.Tensor = send(self.where, values)[0]
        return sent

    def get(self, values: torch.Tensor) -> Array:
        """Values on the host, for which this waits."""
        return values.cpu().numpy()
