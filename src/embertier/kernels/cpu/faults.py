"""Surviving SIGBUS in a mapped file, as when it was cut short or its device fails.

A guarded mapping that faults is replaced by zeros, and the code that touched it goes on. So guard
only a file whose readers check it afterwards. Any other SIGBUS goes to the former handler.
"""

import ctypes
import mmap
import platform
import signal
import sys
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from embertier.kernels.cpu.jit import c_kernel
from embertier.kernels.cpu.machine import BYTES, I32, I64, INT, at, call, instruction
from embertier.kernels.layout import Array

# The constants, and the layouts of `sigaction` and `siginfo_t`, are those of these systems.
_IS_SUPPORTED = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
_MAP_FIXED, _MAP_NORESERVE, _SA_SIGINFO, _SA_ONSTACK = 0x10, 0x4000, 4, 0x8000000
_ACTION_WORDS, _FLAGS_WORD, _CODE_BYTE, _ADDRESS_BYTE = 19, 17, 8, 16
_SIGBUS = int(signal.SIGBUS)
# The table has whether damage was seen, the former action, and each mapping's address and size.
_FORMER, _FIRST, _WORDS = 1, 1 + _ACTION_WORDS, 1 << 21

_table = np.frombuffer(mmap.mmap(-1, 8 * _WORDS, mmap.MAP_PRIVATE), np.int64)
_places: dict[int, int] = {}  # in the table, by a mapping's address
_sigaction, _current = ctypes.PyDLL(None).sigaction, (ctypes.c_int64 * _ACTION_WORDS)()
_unused, _freed = count(_FIRST, 2), list[int]()
binding.add_symbol("embertier_guarded", _table.ctypes.data)


@instruction(INT)
def _table_address(builder: Any) -> Any:
    return builder.ptrtoint(ir.GlobalVariable(builder.module, I64, "embertier_guarded"), I64)


@instruction(types.boolean, INT, INT)
def _map_zeros(builder: Any, address: Any, size: Any) -> Any:
    flags = I32(mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE)
    got = call(builder, "mmap", I64, address, size, I32(mmap.PROT_READ), flags, I32(-1), I64(0))
    return builder.icmp_signed("==", got, address)


@instruction(types.void, INT)
def _give_back(builder: Any, action: Any) -> None:
    call(builder, "sigaction", I32, I32(_SIGBUS), builder.inttoptr(action, BYTES), I64(0))


@instruction(types.void)
def _send_again(builder: Any) -> None:
    call(builder, "raise", I32, I32(_SIGBUS))


@c_kernel
def _handle(_signal: int, info: int, _context: int) -> None:
    base = _table_address()
    table, address = at(base, np.int64), at(info + _ADDRESS_BYTE, np.int64)[0]
    is_fault = at(info + _CODE_BYTE, np.int32)[0] > 0  # and not sent by a process
    for place in range(_FIRST, _WORDS if is_fault else 0, 2):
        if 0 <= address - table[place] < table[place + 1]:
            table[0] = 1
            if _map_zeros(table[place], table[place + 1]):
                return
    _give_back(base + 8 * _FORMER)
    table[_FORMER] = 0  # the default, in case that handler passes the signal back here
    if not is_fault:  # a fault comes again by itself
        _send_again()


@cache
def _action() -> Array:
    action = np.zeros(_ACTION_WORDS, np.int64)
    action[0], action[_FLAGS_WORD] = _handle(), _SA_SIGINFO | _SA_ONSTACK
    return action


def keep_watch() -> None:
    """Call this before guarded mappings are read, since a library may have taken the signal."""
    if _places:
        _sigaction(_SIGBUS, None, _current)
        if _current[0] != _action()[0]:
            _install()


def _install() -> bool:
    former = np.zeros(_ACTION_WORDS, np.int64)
    if _sigaction(_SIGBUS, _action().ctypes, former.ctypes):
        return False
    if former[0] != _action()[0]:
        _table[_FORMER:_FIRST] = former
    return True


def guard(address: int, size: int) -> bool:
    """False if that cannot be done here."""
    if address in _places:
        return True
    if not (_IS_SUPPORTED and _install()):
        return False
    try:
        place = _freed.pop()
    except IndexError:
        if (place := next(_unused)) >= _WORDS:
            return False
    _table[place], _table[place + 1] = address, size
    if _places.setdefault(address, place) != place:
        _free(place)
    return True


def _free(place: int) -> None:
    _table[place + 1] = 0
    _freed.append(place)


def release(address: int) -> None:
    """Call this before a mapping ends."""
    if place := _places.pop(address, 0):
        _free(place)


def is_guarded(address: int) -> bool:
    return address in _places


def note_damage() -> None:
    _table[0] = 1


def has_seen_damage() -> bool:
    """Whether any file has faulted, or failed a check that it once passed."""
    return bool(_table[0])
