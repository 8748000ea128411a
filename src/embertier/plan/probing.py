"""Measuring this machine, in a few seconds."""

import importlib.util
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from embertier.errors import BadValueError
from embertier.formats.synthetic import power_law
from embertier.kernels.cpu.hashing import Distinct
from embertier.plan.machine import MEASURED, Gpu, Host, Machine
from embertier.store.options import default_ram_bytes, default_threads

_BYTES, _PAGE, _READS, _SECONDS = 64 << 20, 4096, 2048, 0.25
_ROWS, _UNITS = 2048, 512


def _seconds(work: Callable[[], object], patience: float = _SECONDS) -> float:
    work()
    taken: list[float] = []
    while len(taken) < 3 or sum(taken) < patience:
        began = time.perf_counter()
        work()
        taken.append(time.perf_counter() - began)
    return float(np.median(taken))


def _bandwidth(cores: int) -> int:
    source, target = np.ones((2, cores, max(_BYTES // cores, 8 << 20)), np.uint8)
    with ThreadPoolExecutor(cores) as pool:
        return int(2 * source.nbytes / _seconds(lambda: list(pool.map(np.copyto, target, source))))


def _flops(has_torch: bool) -> float:
    """Through the layers that a DLRM uses, where there is torch."""
    if not has_torch:
        given, weights = np.ones((_ROWS, _UNITS), np.float32), np.eye(_UNITS, dtype=np.float32)
        return 2 * _ROWS * _UNITS**2 / _seconds(lambda: given @ weights)
    import torch

    from embertier.models.dense import Rectified

    layer, rows = Rectified(_UNITS, _UNITS), torch.ones(_ROWS, _UNITS, requires_grad=True)
    with torch.enable_grad():
        seconds = _seconds(lambda: layer(rows).backward(rows.detach()), 3 * _SECONDS)
    return 6 * _ROWS * _UNITS**2 / seconds


def _disk(folder: Path) -> dict[str, Any]:
    figures: dict[str, Any] = {"disk": shutil.disk_usage(folder).free}
    if not (os.access(folder, os.W_OK) and hasattr(os, "posix_fadvise")):
        return figures
    random = np.random.default_rng(0)
    content, pages = random.bytes(_BYTES // 2), random.permutation(_BYTES // 2 // _PAGE)[:_READS]
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        began, number = time.perf_counter(), file.fileno()
        file.write(content)
        os.fsync(number)
        figures["disk_bandwidth"] = int(len(content) / (time.perf_counter() - began))
        os.posix_fadvise(number, 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.perf_counter()
        for start in (pages * _PAGE).tolist():  # all are started first, as a lookup does
            os.posix_fadvise(number, start, _PAGE, os.POSIX_FADV_WILLNEED)
        for start in (pages * _PAGE).tolist():
            os.pread(number, 1, start)
    return figures | {"disk_reads": _READS / (time.perf_counter() - began)}


def _gpu() -> dict[str, Any]:
    import torch

    if not torch.cuda.is_available():
        return {}

    def seconds(work: Callable[[], object]) -> float:
        return _seconds(lambda: (work(), torch.cuda.synchronize()))  # type: ignore[func-returns-value]

    square, count = torch.ones(8192, 8192, device="cuda"), torch.cuda.device_count()
    targets = {"memory_bandwidth": square.clone(), "link": square.cpu().pin_memory()}
    targets |= {"peer_link": square.to("cuda:1")} if count > 1 else {}
    figures: dict[str, Any] = {
        name: int(square.nbytes / seconds(partial(square.copy_, source, non_blocking=True)))
        for name, source in targets.items()
    }
    figures["memory_bandwidth"] *= 2
    figures["flops"] = 2 * len(square) ** 3 / seconds(lambda: square @ square)
    return figures | {"memory": torch.cuda.mem_get_info()[1], "count": count, "efficiency": 1.0}


def probe(folder: Path) -> Machine:
    """The disk is that of `folder`."""
    if not folder.is_dir():
        raise BadValueError(f"{folder} is no folder")
    has_torch = all(map(importlib.util.find_spec, ("torch", "safetensors")))
    cores, small = default_threads(), np.arange(8)
    keys = power_law(np.random.default_rng(0), 1 << 20, 1 << 14)
    host = {
        "memory": 2 * default_ram_bytes(),
        "count": 1,
        "cores": cores,
        "call_seconds": _seconds(lambda: [small[1:].sum() for _ in range(100)]) / 100,
        "key_seconds": _seconds(lambda: Distinct(keys)) / len(keys),
        "memory_bandwidth": _bandwidth(cores),
        "flops": _flops(has_torch),
        "efficiency": 1.0,
        **_disk(folder),
    }
    gpu = _gpu() if has_torch else {}
    sources = [*(f"host.{name}" for name in host), *(f"gpu.{name}" for name in gpu)]
    measured = dict.fromkeys(sources, MEASURED)
    return Machine("this machine", Host(**host), Gpu(**gpu) if gpu else None, measured)
