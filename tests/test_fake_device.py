"""The fake device must refuse each kind of fault that the other tests rely on it to find."""

import gc

import pytest
import torch
import triton
import triton.language as tl

from tests import fake_device

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not fake_device.IS_NEEDED, reason="a real device is here"),
]


@triton.jit
def copy_kernel(source, target, shift, STRIDE: tl.constexpr):
    place = tl.program_id(0)
    tl.store(target + place * STRIDE, tl.load(source + (place + shift) % tl.num_programs(0)))


@triton.jit
def order_kernel(count, order):
    tl.store(order + tl.atomic_add(count, 1), tl.program_id(0))


def test_tensors_of_different_devices_do_not_mix():
    here = torch.ones(3, device="cuda")
    for other in (torch.ones(3), torch.ones(3, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            here + other
        with pytest.raises(ValueError, match="not on cuda:0"):
            copy_kernel[(3,)](other, here, 0, 1)
    with pytest.raises(TypeError, match="numpy"):
        here.numpy()
    assert (here * torch.tensor(2)).device == torch.device("cuda:0")


def test_it_counts_waits_launches_and_bytes(fake):
    with fake.counting() as log:
        values = torch.ones(4).pin_memory().to("cuda", non_blocking=True)
        assert values[values > 0].sum().item() == values.cpu().sum()
    assert (log.waits, log.launches, log.bytes) == (3, 4, 32)


def test_programs_come_in_any_order_and_may_not_race_or_stray():
    order, source = torch.zeros(9, dtype=torch.int32).cuda(), torch.ones(4).cuda()
    order_kernel[(9,)](order.new_zeros(1), order)
    assert order.tolist() != sorted(order.tolist()) == list(range(9))
    copy_kernel[(4,)](source, source, 0, 1)
    for target, shift, stride in ((source, 1, 1), (source.clone(), 0, 0)):
        with pytest.raises(RuntimeError, match="race"):
            copy_kernel[(4,)](source, target, shift, stride)
    with pytest.raises(Exception, match="outside"):
        copy_kernel[(4,)](source, source.new_ones(99)[:3], 0, 1)


def test_streams_must_be_put_in_order(fake):
    side, values = torch.cuda.Stream(), torch.ones(3, device="cuda")
    with torch.cuda.stream(side):
        with pytest.raises(RuntimeError, match="another stream"):
            values + 1
        side.wait_stream(fake.defaults[0])
        values + 1
    fake.faults.clear()
    del values
    gc.collect()
    assert fake.faults.pop() == "memory was freed while another stream used it"
