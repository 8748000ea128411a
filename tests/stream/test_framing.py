"""Any bytes are read or refused, in memory that follows their length."""

import struct
import tracemalloc
import zlib
from contextlib import suppress

import numpy as np
import pytest

from tests.streaming import catch_up, poll_until, send

# isort: split
# Without Kafka's client, the import above has skipped this file.
from embertier.stream import Subscriber, messages, outgoing

HEADER = {"store": "s", "since": 0, "commit": 1, "attempt": "a", "number": 0, "kind": "rows"}
HEADER |= {"table": "t", "role": "rows"}


def framed(body, header_bytes):
    return b"EMBT" + struct.pack("<III", zlib.crc32(body, 1), 1, header_bytes) + body


def mutated(sound, random):
    value = bytearray(sound)
    for _ in range(random.integers(1, 4)):
        start = random.integers(len(value) + 1)
        choices = [b"", random.bytes(3), b"\xff" * 4, b"[", b'"', b"9" * 30, value[start:][:40]]
        value[start : start + random.integers(5)] = choices[random.integers(len(choices))]
    return bytes(value)


def test_damage_is_refused_even_under_a_checksum_that_fits():
    random, sound = np.random.default_rng(0), messages.encode(HEADER, bytes(48))
    body, outcomes = sound[16:], set()
    for _ in range(3000):
        if (value := mutated(sound, random)) != sound:
            with pytest.raises(messages.Malformed):
                messages.decode(value)
        changed = mutated(body, random)
        size = int(random.choice([len(body) - 48, len(changed) + 1, 2**32 - 1, 0]))
        try:
            header, payload = messages.decode(framed(changed, size))
            keys, rows = messages.keys_and_rows(payload, 16)
        except messages.Malformed:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert header.keys() >= HEADER.keys()
            assert size + keys.nbytes + rows.nbytes == len(changed)
    assert outcomes == {"read", "refused"}
    with pytest.raises(messages.Malformed):
        messages.decode(framed(body[:-48], len(body)))


@pytest.mark.parametrize("key_type", ["int64", "uint32"])
def test_hps_bytes_are_read_exactly_or_refused(key_type):
    random, read = np.random.default_rng(1), 0
    sound = messages.encode_hps(np.arange(5), np.ones((5, 3)), key_type)
    for _ in range(3000):
        with suppress(messages.Malformed):
            keys, rows = messages.decode_hps(value := mutated(sound, random), key_type, 3)
            assert len(value) == 8 or messages.encode_hps(keys, rows, key_type) == value
            read += 1
    assert 0 < read < 3000


@pytest.mark.parametrize(
    ("start", "unit"),
    [(b"", b"["), (b"", b'{"a":'), (b"", b"9"), (b"0.", b"9"), (b'"', b"\\u0041"), (b"[", b"[],")],
)
def test_a_long_header_is_refused_in_memory_that_follows_its_length(start, unit):
    body = start + unit * (300_000 // len(unit))
    value = framed(body, len(body))
    tracemalloc.start()
    try:
        for decode in (messages.decode, lambda value: messages.decode_hps(value, "int64", 4096)):
            with pytest.raises(messages.Malformed):
                decode(value)
        assert tracemalloc.get_traced_memory()[1] < 32 * len(value)
    finally:
        tracemalloc.stop()


def test_a_header_too_deep_to_save_does_not_stop_a_replica(mocked, kafka):
    (source, replica), nested = mocked, []
    for _ in range(800):
        nested = [nested]
    source.commit()
    sound = [value for *_, value in outgoing.Outgoing(source, 1).ours("t", set())]
    begin = messages.decode(sound[0])[0] | {"attempt": "odd"}
    begin["tables"]["t"]["more"] = nested
    begin["tables"]["t"]["whole"] = nested
    with Subscriber(replica, kafka.brokers, topic="t") as subscriber:
        send(kafka.brokers, "t", messages.encode(begin))
        poll_until(subscriber, lambda: subscriber.stats()["applied"])
        send(kafka.brokers, "t", *sound)
        catch_up(subscriber, source)
