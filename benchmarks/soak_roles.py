"""The soak's trainer and clients. A row follows from its key and the step, so each can be checked.

The table "clock" holds the step, and is published after the rows. So a row is no older than a
clock that was read with it or before it, and no newer than the trainer's last commit.
The replica that follows the bucket swaps whole versions, so its rows are exactly the clock's.
"""

import json
import re
import sys
import time
from http.client import HTTPException
from itertools import count
from pathlib import Path

import numpy as np

import embertier as et
from embertier.formats.synthetic import power_law
from embertier.stream import Publisher

KEYS, CLIENTS, URL = np.arange(200_000), 6, "s3://models/soak"
FOLLOWERS = 4, 5  # the clients of the replica that follows the bucket
STEP, SEEN, ANSWERS = 0, 1, 3  # places in the shared counts: SEEN by server, ANSWERS by client
_DIM, _PERIOD, _GROUPS, _STEP_SECONDS = 16, 500, 20, 0.2
_MOVE = np.resize(np.float32([1, -1]), _DIM)


def _moves(keys, step):
    return (step + keys % _PERIOD) // _PERIOD


def rows_at(keys, step):
    first = (keys[:, None] + 1) * (2 * np.arange(_DIM) + 1) ** 3 * 0x9E3779B1 >> 20 & 255
    return np.float32(first - 128 + _moves(keys, step)[:, None] * _MOVE)


def counts_in(folder):
    return np.memmap(folder / "counts", np.int64)


def build(store):
    """A user's module, whose dense weights say which step they are of."""
    import torch

    from embertier import nn

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.item = nn.Embedding(store["item"])
            self.register_buffer("step", torch.tensor(0))

        def forward(self, keys):
            return {"rows": self.item(keys), "step": self.step.expand(len(keys))}

    return Model()


def prepare(folder):
    from embertier import nn

    np.zeros(ANSWERS + CLIENTS, np.int64).tofile(folder / "counts")
    with et.open(folder / "source") as store:
        store.create_table("item", _DIM).upsert(KEYS, rows_at(KEYS, 0))
        store.create_table("clock", 1).upsert([0], [[0]])
        store.create_index("item", attributes={"key": KEYS, "part": KEYS % _GROUPS})
        nn.save(store, build(store), meta={"step": 0})
        store.snapshot(folder / "replica")
        store.snapshot(URL)


def publisher(store, brokers):
    is_first = not any(store.path.glob("PUBLISHED-*[!k]"))
    return Publisher(store, brokers, since=1 if is_first else None)


def trainer(folder, brokers):
    import torch

    from embertier import nn, optim

    counts = counts_in(folder)
    with et.open(folder / "source", ram="2MiB", threads=1) as store:
        optimizer = optim.SGD(model := build(store), lr=1)
        assert store.meta["step"] >= counts[STEP], "a commit was lost"
        nn.load(store, model)
        sender = publisher(store, brokers)
        for step in count(store.meta["step"] + 1):
            (model.item(KEYS[-step % _PERIOD :: _PERIOD]) @ torch.tensor(-_MOVE)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            store["clock"].upsert([0], [[step]])
            model.step.fill_(step)
            nn.save(store, model, optimizer, meta={"step": step})
            counts[STEP] = step
            sender.publish()
            if not step % 5:
                store.snapshot(URL, grace=5)
            time.sleep(_STEP_SECONDS)


def _check_lookup(infer, random, counts, is_whole):
    keys = np.append(power_law(random, len(KEYS), 256), random.choice(KEYS, 256))
    reply = infer("m", KEYS=np.append(keys, 0)[None], NUMKEYS=np.int32([[len(keys), 1]]))
    rows, step = np.split(reply("OUTPUT0"), [-1])
    rows, step = rows.reshape(-1, _DIM), int(step[0])
    ahead = (rows - rows_at(keys, step)) * _MOVE
    most = _moves(keys, step if is_whole else counts[STEP]) - _moves(keys, step)
    assert (ahead == ahead[:, :1]).all(), "a row was never written"
    assert np.isin(ahead, np.arange(most.max() + 1)).all(), "a row is stale"
    assert (ahead[:, 0] <= most).all(), "a row was never committed"
    return step


def _check_module(infer, random, step):
    reply = infer("m.forward", keys=(keys := random.choice(KEYS, 64)))
    assert reply("step")[0] >= step, "the module went back"
    assert np.array_equal(reply("rows"), rows_at(keys, reply("step")[0])), "its weights are apart"


def _check_search(infer, random, counts, step):
    """Each query has a filter of its own."""
    queries = np.float32(random.integers(-4, 5, (3, _DIM)))
    filters = random.integers([_GROUPS, len(KEYS) // 2], size=(3, 2)).tolist()
    where = np.array(["part = :part AND key >= :least"], object)
    params = np.array([json.dumps({"part": p, "least": least}) for p, least in filters], object)
    reply = infer("m.search", {"recall": 1}, QUERIES=queries, WHERE=where, PARAMS=params)
    steps = [*range(step, last := counts[STEP], _PERIOD), last]
    for query, (part, least), keys, scores in zip(
        queries, filters, reply("KEYS"), reply("SCORES"), strict=True
    ):
        eligible = KEYS[(part == KEYS % _GROUPS) & (least <= KEYS)]
        assert len(set(keys)) == 10
        assert np.isin(keys, eligible).all(), "a hit fails the filter"
        places = np.searchsorted(eligible, keys)
        possible = np.array([rows_at(eligible, version) @ query for version in steps])
        assert (possible[:, places] == scores).any(0).all(), "a score is of no row"
        assert np.delete(possible.min(0), places).max() <= scores[-1], "a hit is missing"


def client(folder, number, port):
    from tritonclient import grpc, http

    module = (http, grpc)[int(number) % 2]
    counts, follows = counts_in(folder), int(number) in FOLLOWERS
    random = np.random.default_rng(int(number))

    def infer(model, parameters=None, **tensors):
        inputs = [
            module.InferInput(n, v.shape, http.np_to_triton_dtype(v.dtype)).set_data_from_numpy(v)
            for n, v in tensors.items()
        ]
        return stock.infer(model, inputs, parameters=parameters).as_numpy

    while True:
        try:
            with module.InferenceServerClient(f"127.0.0.1:{port}") as stock:
                while True:
                    seen = counts[SEEN + follows]
                    step = _check_lookup(infer, random, counts, follows)
                    assert step >= seen, "time went back"
                    counts[SEEN + follows] = max(step, counts[SEEN + follows])
                    _check_search(infer, random, counts, step)
                    if follows:
                        _check_module(infer, random, step)
                    counts[ANSWERS + int(number)] += 2 + follows
                    time.sleep(0.02)
        except (OSError, HTTPException, http.InferenceServerException) as error:
            is_refusal = isinstance(error, http.InferenceServerException)
            if is_refusal and not re.search("UNAVAILABLE|still fetching", str(error)):
                raise
            time.sleep(0.2)


if __name__ == "__main__":
    {"trainer": trainer, "client": client}[sys.argv[2]](Path(sys.argv[1]), *sys.argv[3:])
