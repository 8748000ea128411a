"""The public `open` of a sharded store."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from embertier.api import values
from embertier.api.local import LocalBackend
from embertier.distributed import folders
from embertier.distributed.backend import ShardedBackend
from embertier.distributed.launch import join_launched
from embertier.distributed.layout import Layout, Sharding
from embertier.distributed.ranges import Ranges, are_ours, choose_ranges
from embertier.distributed.ranks import Ranks
from embertier.distributed.shard import LocalShard
from embertier.distributed.store import ShardedStore
from embertier.distributed.wire import WIRES
from embertier.errors import BadValueError
from embertier.store import options as defaults
from embertier.store.files.manifest import random_name
from embertier.store.options import Opening, Options, PlacementArgument, whole_number
from embertier.store.upkeep.resharding import Root

TIMEOUT_SECONDS = 600.0


def open(  # noqa: A001
    path: str | os.PathLike[str],
    *,
    group: Any = None,
    sharding: Sharding = None,
    shard_by: Mapping[str, str] | None = None,
    wire: str = "float32",
    servers: int = 0,
    asynchronous: bool = False,
    timeout: float = TIMEOUT_SECONDS,
    ram: int | str | None = None,
    gpu: int | str | None = None,
    device: Any = None,
    remote: str | None = None,
    placement: PlacementArgument = None,
    threads: int | None = None,
    readonly: bool = False,
    at: str | None = None,
) -> ShardedStore:
    """`embertier.open` on all ranks of a process group, which is made here if there is none.

    `sharding` is "row", "table", "replicated" or a rank: for all tables, or by name. `shard_by`
    gives a reader's tables an attribute to share out their search by. `wire` is how rows and
    gradients travel in training. The last `servers` ranks hold all the rows, and only `follow`.
    With `asynchronous`, the others do not wait for each other. Budgets are each rank's own.

        with embertier.distributed.open("model") as store:
            rows = store["item"].lookup(this_ranks_keys)
    """
    root = Root(Options.storage, values.as_path(path).absolute())
    patience = timedelta(seconds=values.real_number(timeout, "timeout", 0.1, 1e7))
    if wire not in WIRES:
        raise BadValueError(f"wire must be one of {', '.join(WIRES)}, not {wire!r}")
    if (at is not None or shard_by) and not readonly:
        raise BadValueError("at= and shard_by= need readonly=True")
    if asynchronous and not servers:
        raise BadValueError("asynchronous trainers need at least one server")
    options = Options(ram, gpu, device, remote, placement, threads)
    if gpu := options.gpu_bytes:
        from embertier.store.tiers.gpu.device import Device

        if device is None and torch.cuda.is_available():
            number = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            device = torch.device("cuda", number)
        # This refuses a bad one, before any shard is made or moved.
        device = options.device = Device(device).where
        if device.type == "cuda":
            torch.cuda.set_device(device)  # which NCCL and a plain `.cuda()` go by
    sharding = options.plan.sharding or None if sharding is None else sharding
    join_launched(patience)
    with ExitStack() as held:
        ranks = Ranks(group, patience, device if gpu else None)
        held.callback(ranks.close)
        if not (servers or readonly) and ranks.size == options.plan.ranks:
            servers = options.plan.servers
        servers = whole_number(servers, "servers", 0, ranks.size - 1)
        layout = Layout(ranks.rank, ranks.size, servers, sharding)
        layout.whole, neighbours = bool(shard_by), int(ranks.on_this_host.sum())
        agreed = ranks.gather(repr((sharding, shard_by, wire, servers, asynchronous, readonly, at)))
        if len(set(agreed)) > 1:
            raise BadValueError(f"all ranks must open the store alike, and they gave {agreed}")
        if ram is None and options.plan.ram is None:
            holders = int(ranks.on_this_host[layout.holders].sum())
            sharers = holders if ranks.rank in layout.holders else neighbours
            options.ram_bytes = defaults.default_ram_bytes() // sharers
        if threads is None:
            options.threads = max(defaults.default_threads() // neighbours, 1)
        if readonly:
            folder, turn = folders.for_reading(ranks, root, layout)
        else:
            folder, turn = folders.for_writing(ranks, root, layout, held)
        opening = Opening(folder, readonly, at, turn, ranks.gather(random_name())[0])
        ranges, opened = dict[str, Ranges](), list[LocalBackend]()

        def open_shard() -> None:
            share = partial(are_ours, layout, ranges) if layout.whole and ranks.size > 1 else None
            opened.append(local := LocalBackend(opening, options, share))
            held.callback(local.abandon)
            local.status.path = root.path

        ranks.agreed(open_shard)
        ranges |= choose_ranges(opened[0], ranks, layout, shard_by or {})
        shard = LocalShard(opened[0], ranks, layout, opening.writer_id)
        backend = ShardedBackend(shard, ranges, wire, asynchronous)
        backend.held = held.pop_all()
        return ShardedStore(backend)
