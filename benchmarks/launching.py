"""Real ranks that talk only on loopback, for benchmarks and tests."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.preloading"])


def _rank(work, rank, size, file, arguments, backend):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group(backend, f"file://{file}", rank=rank, world_size=size)
    try:
        return work(rank, size, *arguments)
    finally:
        torch.distributed.destroy_process_group()


def on_ranks(size, work, *arguments, backend="gloo"):
    """Each rank's result of work(rank, size, *arguments)."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, _CONTEXT) as pool:
        given = size, f"{folder}/meeting", arguments, backend
        futures = [pool.submit(_rank, work, rank, *given) for rank in range(size)]
        errors = list(filter(None, (future.exception() for future in futures)))
        for error in sorted(errors, key=lambda failure: "has lost another" in str(failure)):
            raise error
        return [future.result() for future in futures]


def torchrun(size, *arguments):
    """The command line of `torchrun`, whose own store would listen on every interface."""
    return [
        sys.executable,
        "-m",
        "benchmarks.launching",
        f"--nproc-per-node={size}",
        *map(str, arguments),
    ]


if __name__ == "__main__":
    gc.disable()
    from torch.distributed import TCPStore, run

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
