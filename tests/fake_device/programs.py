"""Triton's interpreter, with a kernel's programs in shuffled order and each access checked.

Two programs race if one stores where the other loads or stores, or uses an atomic. A kernel says
that it can bear this by loading the value as `volatile`. Threads inside a program are not modelled.
"""

import dataclasses
import random
import threading
from itertools import product

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter

from tests.fake_device.tensors import REAL, block_of

_LOAD, _VOLATILE, _STORE, _ATOMIC = range(4)
_INTERPRETER = threading.RLock()  # it keeps the running program in globals


class _Launch:
    def __init__(self, name, tensors, grid, stream, shuffler):
        self.name, self.stream, self.accesses, self.program = name, stream, [], -1
        self.patched = set()
        self.order = list(product(*map(range, (*grid, 1, 1)[:3])))
        shuffler.shuffle(self.order)
        tensors = sorted((t for t in tensors if t.numel()), key=REAL.data_ptr)
        self.blocks = list(map(block_of, tensors))
        self.starts = np.array([tensor.data_ptr() for tensor in tensors], np.uint64)
        ends = [tensor.data_ptr() + tensor.nbytes for tensor in tensors]
        self.ends = np.maximum.accumulate(np.array(ends, np.uint64))

    def access(self, kind, pointers, mask):
        addresses = np.asarray(pointers.data)[np.broadcast_to(mask.data, pointers.data.shape) != 0]
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        owners = np.searchsorted(self.starts, addresses, "right") - 1
        outside = (owners < 0) | (addresses + size > self.ends[owners])
        while kind == _LOAD and outside.any() and (block := self._block_at(addresses[outside][0])):
            self.blocks.append(block)  # which a description has led it to
            outside &= (addresses < block.span.start) | (addresses + size > block.span.stop)
        if (outside | (addresses % size != 0)).any():
            raise RuntimeError(f"{self.name} goes outside its tensors, or is misaligned")
        self.accesses.append((kind, self.program, addresses, owners))

    def _block_at(self, address):
        blocks = (block for block in list(self.stream.machine.blocks) if int(address) in block.span)
        return next((block for block in blocks if block.stream.device == self.stream.device), None)

    def _of(self, *kinds):
        """The addresses, their programs and their tensors."""
        parts = [(a, np.full(len(a), p), o) for kind, p, a, o in self.accesses if kind in kinds]
        empty = np.empty(0, np.uint64), np.empty(0, int), np.empty(0, int)
        return [np.concatenate(field) for field in zip(empty, *parts, strict=True)]

    def changed(self):
        return [self.blocks[i] for i in np.unique(self._of(_STORE, _ATOMIC)[2])]

    def races(self):
        if len(self.order) < 2:
            return False
        borne = self._of(_VOLATILE)[0]
        for writes, others in ((_STORE, (_LOAD, _STORE, _ATOMIC)), (_ATOMIC, (_LOAD,))):
            written, writers, _ = self._of(writes)
            if len(order := np.flatnonzero(~np.isin(written, borne))):
                order = order[np.argsort(written[order])]
                used, users, _ = self._of(*others)
                met = order[np.searchsorted(written[order[:-1]], used)]
                if ((written[met] == used) & (writers[met] != users)).any():
                    return True
        return False


def install(machine, replace):
    builder, function = interpreter.InterpreterBuilder, interpreter.InterpretedFunction
    shuffler, running = random.Random(0), []

    def run(kernel, *args, grid, warmup, real=function.run, **kwargs):
        name, stream = kernel.fn.__name__, machine.stream()
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if any(tensor.device != stream.device for tensor in tensors):
            raise ValueError(f"{name} is given a tensor that is not on {stream.device}")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError(f"{name} is given a tensor with gaps")
        if max(grid[1:], default=0) > 65_535:
            raise ValueError(f"the grid of {name} is too large")
        machine.note("launch", name, stream)
        with _INTERPRETER, _disable_current_modes(), np.errstate(all="ignore"):
            running[:] = [launch := _Launch(name, tensors, grid, stream, shuffler)]
            plain = [_on_host(value) for value in args]
            real(kernel, *plain, grid=grid, warmup=warmup, **kwargs)
        if launch.races():
            raise RuntimeError(f"two programs of {name} race")
        stream.work(name, launch.blocks, launch.changed())

    def next_program(self, *_, real=builder.set_grid_idx):
        running[0].program += 1
        real(self, *running[0].order[running[0].program])

    def load(self, pointers, mask, *rest, real=builder.create_masked_load):
        running[0].access(_VOLATILE if rest[-1] else _LOAD, pointers, mask)
        return real(self, pointers, mask, *rest)

    def store(self, pointers, value, mask, *rest, real=builder.create_masked_store):
        running[0].access(_STORE, pointers, mask)
        return real(self, pointers, value, mask, *rest)

    def atomic(self, act, pointers, value, mask, *rest, real=builder.create_atomic_rmw):
        running[0].access(_ATOMIC, pointers, mask)
        return real(self, act, pointers, value, mask, *rest)

    def patch_language(code, real=interpreter._patch_lang):
        """The interpreter does this for each call of a function, which takes most of its time."""
        if (kind := "tl" in code.__globals__) not in running[0].patched:
            running[0].patched.add(kind)
            return real(code)
        return None

    replace(function, "run", run)
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    replace(interpreter.interpreter_builder, "options", options)  # it checks nothing, and slowly
    replace(interpreter, "_patch_lang", patch_language)
    replace(builder, "set_grid_idx", next_program)
    replace(builder, "create_masked_load", load)
    replace(builder, "create_masked_store", store)
    replace(builder, "create_atomic_rmw", atomic)


def _on_host(value):
    """The same memory, as the interpreter takes it."""
    is_tensor = isinstance(value, torch.Tensor)
    return torch.from_numpy(REAL.numpy(value.detach())) if is_tensor else value
