"""The devices, their streams, and the order of the work on them, which vector clocks keep."""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

DEVICES = 2


class Entry(NamedTuple):
    kind: str  # "wait", "launch" or "copy"
    name: str
    size_bytes: int
    thread: threading.Thread
    stream: "Stream"


class Log(list):
    def of_this_thread(self):
        return Log(entry for entry in self if entry.thread is threading.current_thread())

    def names(self, kind):
        return [entry.name for entry in self if entry.kind == kind]

    @property
    def waits(self):
        return len(self.names("wait"))

    @property
    def launches(self):
        """Triton's, and every operation of torch's that computes on a device."""
        return len(self.names("launch"))

    @property
    def bytes(self):
        return sum(entry.size_bytes for entry in self)


class Machine:
    def __init__(self):
        self.lock, self.local = threading.RLock(), threading.local()
        self.done = Counter()  # for each stream, how much of its work the host has waited for
        self.defaults = [Stream(self, index) for index in range(DEVICES)]
        self.streams = list(self.defaults)
        self.blocks = weakref.WeakSet()
        self.used = set()  # the devices that would have a context
        self.faults = []  # those that are found where nothing can be raised
        self._logs = []

    @property
    def current(self):
        return getattr(self.local, "device", 0)

    def index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        if (index or 0) >= DEVICES:
            raise RuntimeError("invalid device ordinal")
        return self.current if index is None else index

    def stream(self, device=None):
        index = self.index(device)
        return getattr(self.local, f"stream{index}", self.defaults[index])

    def note(self, kind, name, stream, size_bytes=0):
        for log in list(self._logs):
            log.append(Entry(kind, name, size_bytes, threading.current_thread(), stream))

    @contextmanager
    def counting(self):
        self._logs = [*self._logs, log := Log()]
        try:
            yield log
        finally:
            self._logs = [other for other in self._logs if other is not log]

    @contextmanager
    def setting(self, name, value, default):
        before = getattr(self.local, name, default)
        setattr(self.local, name, value)
        try:
            yield
        finally:
            setattr(self.local, name, before)


class Stream:
    def __init__(self, machine, index):
        self.machine, self.device, self.clock = machine, torch.device("cuda", index), Counter()

    def follows(self, other, tick):
        return max(self.clock[other], self.machine.done[other]) >= tick

    def work(self, name, reads, writes):
        """Queue an operation on some blocks of memory."""
        with self.machine.lock:
            self.machine.used.add(self.device.index)
            self.clock[self] += 1
            earlier = [item for block in reads for item in block.writes.items()]
            earlier += [item for block in writes for item in block.uses.items()]
            if not all(self.follows(*item) for item in earlier):
                self.machine.faults.append(problem := f"{name} races with another stream")
                raise RuntimeError(problem)
            for block in (*reads, *writes):
                block.uses[self] = self.clock[self]
            for block in writes:
                block.writes[self] = self.clock[self]

    def record_event(self):
        (event := Event()).record(self)
        return event

    def wait_event(self, event):
        with self.machine.lock:
            self.clock |= event.clock

    def wait_stream(self, other):
        self.wait_event(other)

    def synchronize(self, name="synchronize"):
        with self.machine.lock:
            self.machine.done |= self.clock
        self.machine.note("wait", name, self)


class Event:
    def record(self, stream):
        with stream.machine.lock:
            self.clock = stream.clock.copy()


class Block:
    """The memory of some tensors. Torch's allocator gives it to its first stream again at once."""

    def __init__(self, stream):
        self.stream, self.uses, self.writes, self.recorded = stream, {}, {}, set()
        self.span = range(0)  # of addresses
        stream.machine.blocks.add(self)

    def __del__(self):
        for stream, tick in self.uses.items():
            if stream not in self.recorded and not self.stream.follows(stream, tick):
                stream.machine.faults.append("memory was freed while another stream used it")


def install(machine, replace):
    def device(which):
        return machine.setting("device", machine.index(which), 0)

    def new_stream(device=None, priority=0):
        machine.streams.append(stream := Stream(machine, machine.index(device)))
        return stream

    @contextmanager
    def on_stream(stream):
        index = stream.device.index
        with device(index), machine.setting(f"stream{index}", stream, machine.defaults[index]):
            yield

    def synchronize(which=None):
        with machine.lock:
            for stream in machine.streams:
                if stream.device.index == machine.index(which):
                    machine.done |= stream.clock
        machine.note("wait", "synchronize", machine.stream(which))

    functions = {
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: DEVICES,
        "current_device": lambda: machine.current,
        "set_device": lambda which: setattr(machine.local, "device", machine.index(which)),
        "device": device,
        "device_of": lambda tensor: device(tensor.device) if tensor.is_cuda else nullcontext(),
        "current_stream": machine.stream,
        "Stream": new_stream,
        "stream": on_stream,
        "synchronize": synchronize,
    }
    for name, function in functions.items():
        replace(torch.cuda, name, function)
