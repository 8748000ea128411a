"""The demo's long form: train, compress, serve, ask, change a row and ask again."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

import embertier
from embertier import plan
from embertier.cli import output
from embertier.errors import Error
from embertier.formats.interactions import Columns, read_interactions
from embertier.formats.synthetic import write_interactions
from embertier.models.retrieval_runs import Run

_DIM, _LENGTH, _RECALL_DROP, _PATIENCE_SECONDS = 256, 12, 0.01, 60
Ask = Callable[..., dict[str, Any]]


def _train(folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    rows = 10 * options["ram"] // (4 * _DIM)
    users, items = rows * 2 // 5, rows * 2 // 3  # since a few items are never drawn
    write_interactions(folder / "train.csv", users, items, _LENGTH, seed=0)
    write_interactions(folder / "held-out.csv", 4000, items, _LENGTH, seed=1)
    log = read_interactions([folder / "train.csv"], Columns(None, None, None))
    with embertier.open(folder / "model", **options) as store:
        run, began = Run(store, log, {"dim": _DIM}, 2, False), time.perf_counter()
        with output.progress("Training", "pairs") as advance:
            losses = list(run.train(None, advance))
        run.store_model(run.tuned())
        return {
            "interactions": len(log.rows.taken),
            "table_bytes": 4 * _DIM * sum(len(store[name]) for name in store),
            "losses": losses,
            "seconds": time.perf_counter() - began,
        }


@contextmanager
def _served(path: Path, options: dict[str, Any]) -> Iterator[Ask]:
    command = [sys.executable, "-P", "-m", "embertier", "serve", str(path), "--model=m", "--port=0"]
    command += ["--json", *(f"--{name}={value}" for name, value in options.items() if value)]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("EMBERTIER_")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=plain) as process:
        try:
            if not (ready := process.stdout and process.stdout.readline()):
                raise Error("the demo's server did not start")

            def ask(model: str, parameters: dict[str, Any], **given: int) -> dict[str, Any]:
                types = dict.fromkeys(given, "INT64") | {"NUMKEYS": "INT32"}
                inputs = [
                    {"name": name, "datatype": types[name], "shape": [np.size(v)], "data": [v]}
                    for name, v in given.items()
                ]
                port = json.loads(ready)["port"]
                with closing(HTTPConnection("127.0.0.1", port, _PATIENCE_SECONDS)) as link:
                    body = json.dumps({"inputs": inputs, "parameters": parameters})
                    link.request("POST", f"/v2/models/{model}/infer", body)
                    if "error" in (reply := json.load(link.getresponse())):
                        raise Error(f"the demo's server said: {reply['error']}")
                outputs = {tensor["name"]: tensor["data"] for tensor in reply["outputs"]}
                return outputs | {"version": int(reply["model_version"])}

            yield ask
        finally:
            process.terminate()


def _change(path: Path, budget_bytes: int, ask: Ask) -> dict[str, Any]:
    """Give the user's hundredth item a multiple of the user's own vector, which nothing beats."""
    taken = []
    for user in range(200, -1, -1):
        began = time.perf_counter()
        before = ask("m.recommend", {"k": 100}, USERS=user)["KEYS"]
        taken.append(time.perf_counter() - began)
    with embertier.open(path, ram=budget_bytes) as store:
        store["item"].upsert(before[-1:], 10 * store["user"].lookup([0]))
        row, version, began = store["item"].lookup(before[-1]), store.commit(), time.perf_counter()
        while (seen := ask("m", {}, KEYS=before[-1], NUMKEYS=[1, 0]))["version"] < version:
            if time.perf_counter() > began + _PATIENCE_SECONDS:
                raise Error("the demo's server did not follow a commit")
        seconds = time.perf_counter() - began
    after = ask("m.recommend", {"k": 100}, USERS=0)["KEYS"]
    if after[0] != before[-1] or not np.array_equal(np.float32(seen["OUTPUT0"]), row):
        raise Error("the demo's server gave an old answer; please report this")
    return {
        "request_seconds": float(np.median(taken)),
        "visible_seconds": seconds,
        "before": before,
        "after": after,
    }


def tell(folder: Path, **options: Any) -> tuple[dict[str, Any], list[str]]:
    """What was measured, and the same in words. The options are those of `open`, in bytes."""
    trained, budget = _train(folder, options), options["ram"]
    with output.progress("Compressing", "candidates") as advance:
        small = plan.compress(
            folder / "model",
            folder / "small",
            evaluation=folder / "held-out.csv",
            max_recall_drop=_RECALL_DROP,
            threads=options["threads"],
            _report=advance,
        )
    with _served(folder / "small", options) as ask:
        served = _change(folder / "small", budget, ask)
    recall, size = small["errors"]["recall"], output.size
    return {"training": trained, "compression": small, "serving": served}, [
        f"1. A two-tower model learnt {trained['interactions']:,} synthetic interactions in "
        f"{trained['seconds']:.0f} s. Its tables take {size(trained['table_bytes'])}, under a RAM "
        f"budget of {size(budget)}.",
        f"2. Compression left {size(small['bytes_after'])}. For new users, HR@10 went from "
        f"{recall['before']:.3f} to {recall['after']:.3f}; it may fall by {_RECALL_DROP}.",
        f"3. A server recommends 100 items in {1e3 * served['request_seconds']:.1f} ms. "
        f"User 0's best are {served['before'][:3]}, and the last is {served['before'][-1]}.",
        f"4. That item got a new row, which lookups showed {1e3 * served['visible_seconds']:.0f} "
        f"ms after the commit. Now the best are {served['after'][:3]}.",
    ]
