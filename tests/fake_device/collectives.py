"""NCCL, as gloo groups that take only tensors on the current device."""

import torch.distributed as dist

DEFAULT = {"backend": "gloo"}


def install(machine, replace):
    backends = {}

    def new_group(ranks, timeout, backend, real=dist.new_group, **options):
        backends[group := real(ranks, timeout, "gloo", **options)] = backend
        return group

    def all_to_all_single(out, given, *rest, real=dist.all_to_all_single, **options):
        stream = machine.stream()
        wanted = stream.device if backends[rest[2]] == "nccl" else "cpu"
        if {str(out.device), str(given.device)} != {str(wanted)}:
            raise ValueError(f"this group takes tensors on {wanted}")
        if given.is_cuda:
            machine.note("launch", "nccl", stream)
        return real(out, given, *rest, **options)

    replace(dist, "new_group", new_group)
    replace(dist, "get_backend", lambda group=None: backends.get(group, DEFAULT["backend"]))
    replace(dist, "all_to_all_single", all_to_all_single)
