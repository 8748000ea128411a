"""Tensors that say they are on a device. Their storage, which is the host's, carries their place.

That is a `Block`, PINNED, or OPEN for one that torch's C++ made, which meant it for any device.
"""

import ctypes
import threading

import torch
import torch._dynamo  # a dispatch mode imports it on first use, under the patches
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.fake_device.streams import Block

PINNED, OPEN, CPU = "pinned", "open", torch.device("cpu")
REAL = torch._C.TensorBase
_MAKERS = "empty zeros ones full arange rand randn randint randperm eye linspace tril_indices"
_INDEXERS = "index", "index_put_", "index_put", "_index_put_impl_"
# The host must learn a value or a size from these.
_WAITING = {"_local_scalar_dense", "nonzero", "_unique2", "unique_dim", "unique_consecutive"}
_WAITING |= {"equal", "allclose", "masked_select", "bincount", "is_nonzero", "isin"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return REAL.untyped_storage(tensor._values() if tensor.is_sparse else tensor)


def place_of(tensor):
    return getattr(_storage(tensor), "place", None)


def block_of(tensor):
    return place if isinstance(place := place_of(tensor), Block) else None


def device_of(tensor):
    return block.stream.device if (block := block_of(tensor)) else CPU


def _settle(tensor, place):
    (storage := _storage(tensor)).place = place
    if isinstance(place, Block):
        place.span = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    return tensor


def _tensors(values):
    if isinstance(values, Tensor):
        return [values]
    return [t for part in values for t in _tensors(part)] if type(values) in (list, tuple) else []


def _needs_a_size(name, args, kwargs):
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    masks = name in _INDEXERS and any(index.dtype == torch.bool for index in _tensors(args[1]))
    return masks or name in _WAITING


class Checks(TorchDispatchMode):
    """Sees each operation, of one thread."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given, out = _tensors([args, *kwargs.values()]), func(*args, **kwargs)
        if func.namespace != "aten" or func.is_view:
            return out
        if not (devices := {device_of(tensor) for tensor in given} - {CPU}):
            if all(place_of(tensor) is OPEN or not tensor.ndim for tensor in given):
                for tensor in _tensors(out) if not given or place_of(given[0]) is OPEN else ():
                    _settle(tensor, OPEN)
            return out
        if name.startswith("_sparse_coo"):  # whose indices C++ has made
            return out
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        changed = (a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write)
        written = _tensors([named.get(argument) for argument in changed])
        stream = self.machine.stream(device_of(next(filter(block_of, given))))
        on_host = [t for t in given if not block_of(t) and place_of(t) is not OPEN]
        strays = [t for t in on_host if t.ndim or any(t is other for other in written)]
        if name == "copy_" or (name in _INDEXERS and block_of(args[0])):
            crossing = args[:2] if name == "copy_" else _tensors(args[1])
            moved = [t for t in strays if any(t is other for other in crossing)]
            strays = [t for t in strays if not any(t is other for other in moved)]
        else:
            moved = []
        if strays or (len(devices) > 1 and name != "copy_"):
            raise RuntimeError(f"expected all tensors to be on the same device, in {name}")
        for tensor in (*written, *_tensors(out)):
            if not block_of(tensor) and not any(tensor is other for other in on_host):
                written.append(_settle(tensor, Block(stream)))
        if name not in _FREE:
            blocks = ([*filter(None, map(block_of, part))] for part in (given, written))
            stream.work(name, *blocks)
            self.machine.note("launch", name, stream)
        for tensor in moved:
            self.machine.note("copy", name, stream, tensor.nbytes)
        if any(tensor.numel() for tensor in moved) or _needs_a_size(name, args, kwargs):
            stream.synchronize(name)
        return out


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, machine, target, non_blocking):
        ctx.back = machine, source = machine, device_of(tensor)
        stream = machine.stream(target if source == CPU else source)
        with _disable_current_modes():
            out = tensor.detach().clone()
        if target != CPU:
            _settle(out, Block(machine.stream(target)))
        stream.work("a copy", [*filter(None, [block_of(tensor)])], [])
        if CPU in (source, target) and tensor.numel():
            machine.note("copy", f"to {target.type}", stream, tensor.nbytes)
            if not (non_blocking and place_of(tensor) is PINNED):
                stream.synchronize(f"to {target.type}")
        if target != CPU:
            machine.stream(target).work("a copy", [], [block_of(out)])
        return out

    @staticmethod
    def backward(ctx, gradient):
        return _Moved.apply(gradient, *ctx.back, False), None, None, None


def install(machine, replace):
    def resolved(device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", machine.index(device)) if device.type == "cuda" else device

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = args[0].device, args[0].dtype
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        out = REAL.to(tensor, dtype or tensor.dtype, copy=copy)
        if device is None or resolved(device) == device_of(out):
            return out
        return _Moved.apply(out, machine, resolved(device), non_blocking)

    def numpy(tensor, force=False):
        if block_of(tensor) and not force:
            raise TypeError("can't convert a CUDA tensor to numpy. Use Tensor.cpu() first")
        tensor = to(tensor.detach(), CPU) if force else tensor
        with _disable_current_modes():
            return REAL.numpy(tensor, force=force)

    def tolist(tensor):
        tensor = to(tensor.detach(), CPU)
        with _disable_current_modes():
            return REAL.tolist(tensor)

    def pinned(tensor):
        machine.used.add(machine.current)
        return _settle(tensor, PINNED)

    def maker(make):
        def made(*args, device=None, pin_memory=False, **kwargs):
            if (device := resolved(device or CPU)).type != "cuda":
                out = make(*args, device=device, **kwargs)
                return pinned(out) if pin_memory else _settle(out, None)
            out = _settle(make(*args, **kwargs), Block(stream := machine.stream(device)))
            if make.__name__ != "empty":
                stream.work(make.__name__, [], [block_of(out)])
                machine.note("launch", make.__name__, stream)
            elif out.numel():
                ctypes.memset(out.data_ptr(), 0xF5, out.nbytes)  # so that nothing relies on zeros
            return out

        return made

    def converter(convert):
        def converted(*args, device=None, requires_grad=False, **kwargs):
            out = convert(*args, **kwargs)
            out = _settle(out, None) if place_of(out) is OPEN else out
            out = out if device is None else to(out, device)
            return out.requires_grad_() if requires_grad else out

        return converted

    def by_device(lists, *rest, real=clip_grad._group_tensors_by_device_and_dtype):
        """As torch groups tensors in C++, where all of these are on the CPU."""
        groups = {}
        for (_, dtype), ([tensors], _) in real(lists, *rest).items():
            for tensor in tensors:
                groups.setdefault((tensor.device, dtype), ([[]], []))[0][0].append(tensor)
        return groups

    def run(thread, real=threading.Thread.run):
        with Checks(machine):
            real(thread)

    methods = {
        "to": to,
        "cpu": lambda tensor: to(tensor, CPU),
        "cuda": lambda tensor, device=None, **more: to(
            tensor, f"cuda:{machine.index(device)}", **more
        ),
        "numpy": numpy,
        "tolist": tolist,
        "pin_memory": lambda tensor: pinned(tensor.clone()),
        "new_tensor": lambda like, data: torch.tensor(data, dtype=like.dtype, device=like.device),
        "record_stream": lambda tensor, stream: block_of(tensor).recorded.add(stream),
        "device": property(device_of),
        "is_cuda": property(lambda tensor: bool(block_of(tensor))),
        "is_cpu": property(lambda tensor: not block_of(tensor)),
    }
    for name, method in methods.items():
        replace(Tensor, name, method)
    for name in _MAKERS.split():
        replace(torch, name, maker(getattr(torch, name)))
    for name in ("tensor", "as_tensor"):
        replace(torch, name, converter(getattr(torch, name)))
    replace(clip_grad, "_group_tensors_by_device_and_dtype", by_device)
    replace(threading.Thread, "run", run)
