"""One small ranker behind our server: with its rows in the store, and with PyTorch's own layers."""

import multiprocessing
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import embertier as et
from benchmarks import services
from benchmarks.measure import Result
from benchmarks.serving import client_at
from embertier import nn
from embertier.formats.synthetic import power_law

ROWS, DIM, HISTORY, _SECONDS, _ROUNDS = 1_000_000, 64, 20, 1.0, 9


class Ranker(torch.nn.Module):
    def __init__(self, _store=None):
        super().__init__()
        torch.manual_seed(0)
        self.user, self.item = torch.nn.Embedding(ROWS, DIM), torch.nn.Embedding(ROWS, DIM)
        self.history = torch.nn.EmbeddingBag(ROWS, DIM)
        layers = torch.nn.Linear(3 * DIM, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1)
        self.top = torch.nn.Sequential(*layers)

    def forward(self, user, item, history):
        return self.top(torch.cat([self.user(user), self.item(item), self.history(history)], 1))


def converted(store):
    return nn.convert(Ranker(), store)


def _request(random, size):
    keys = power_law(random, ROWS, size * (HISTORY + 2)).reshape(size, -1) * 7919 % ROWS
    return {"user": keys[:, 0].copy(), "item": keys[:, 1].copy(), "history": keys[:, 2:].copy()}


def _rate(address, size, seed):
    random, (_, infer) = np.random.default_rng(seed), client_at(address)
    requests = [_request(random, size) for _ in range(200)]
    began, done = time.perf_counter(), 0
    while (taken := time.perf_counter() - began) < _SECONDS:
        infer("m.forward", "OUTPUT0", **requests[done % len(requests)])
        done += 1
    return done / taken


def own_module(_work, folder):
    for name, build in (("converted", converted), ("Ranker", Ranker)):
        with et.open(folder / name, ram="2GiB") as store:
            nn.save(store, build(store))
            store.lookup({table: np.arange(ROWS) for table in store})  # all is in the hot set

    def server(name):
        options = "--model", "m", "--ram", "2GiB", "--threads", 1, "--module", f"{__name__}:{name}"
        return services.server(folder.resolve() / name, *options, cwd=Path(__file__).parents[1])

    with (
        server("converted") as ours,
        server("Ranker") as theirs,
        multiprocessing.get_context("spawn").Pool(4) as clients,  # gevent hangs after a fork
    ):
        addresses, request = [ours.http, theirs.http], _request(np.random.default_rng(0), 9)
        answers = [client_at(at)[1]("m.forward", "OUTPUT0", **request) for at in addresses]
        assert np.allclose(*answers, atol=1e-5)
        for size, count in ((1, 1), (64, 1), (64, 4), (1024, 1)):
            rates = {address: [] for address in addresses}
            for turn in range(_ROUNDS + 1):
                for address in addresses[:: (-1) ** turn]:
                    jobs = [(address, size, turn * count + i) for i in range(count)]
                    rates[address].append(sum(clients.starmap(_rate, jobs, 1)))
            medians = (statistics.median(rates[address][1:]) for address in addresses)
            case = f"`--module`, {size:,} a request, {count} client{'s' * (count > 1)}"
            yield Result(case, "`torch.nn.Embedding`", *medians, "requests/s", 0.8)
