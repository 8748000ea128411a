"""Making the default process group from what `torchrun` has set, also after a restart."""

import os
import secrets
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from embertier.errors import BadValueError, StateError

_POLL_SECONDS = 0.01


def _offer_name(board: Any, size: int, timeout: timedelta) -> str:
    name, deadline = secrets.token_hex(), time.monotonic() + timeout.total_seconds()
    absent = list(range(1, size))
    while absent := [rank for rank in absent if not board.check([f"has/{name}/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {absent[0]} did not come in {timeout.total_seconds():g} s")
        for rank in absent:
            if board.check([f"asks/{rank}"]):
                board.set(f"for/{board.get(f'asks/{rank}').decode()}", name)
        time.sleep(_POLL_SECONDS)
    return name


def _ask_for_name(board: Any, rank: int) -> str:
    board.set(f"asks/{rank}", ticket := secrets.token_hex())
    name: str = board.get(f"for/{ticket}").decode()
    board.set(f"has/{name}/{rank}", "")
    return name


def join_launched(timeout: timedelta) -> None:
    """Make the default group, unless there is one.

    The launcher's key-value store outlives a restart, with the addresses of the ranks that died,
    and each host counts restarts in its own way. So rank 0 names each attempt at random. The others
    ask for that name with a random ticket, to which no earlier attempt can have left an answer.
    """
    if dist.is_initialized():
        return
    if "RANK" not in os.environ:
        raise BadValueError("start the ranks with torchrun, or call init_process_group() first")
    try:
        launcher, rank, size = next(rendezvous("env://", timeout=timeout))
        board = PrefixStore("embertier", launcher)
        name = _ask_for_name(board, rank) if rank else _offer_name(board, size, timeout)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(
            backend, store=PrefixStore(name, board), rank=rank, world_size=size, timeout=timeout
        )
    except (RuntimeError, ValueError) as error:
        raise StateError(f"the ranks cannot reach each other: {error}") from None
