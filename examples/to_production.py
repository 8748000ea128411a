"""A plain PyTorch model is converted, trained by Lightning, killed, resumed, served and updated.

Its tables are over ten times its budget, and its clicks are synthetic. It needs
`pip install ".[torch,serve]" lightning "tritonclient[http]"`.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tritonclient import http

import embertier as et
from embertier import nn, optim
from embertier.lightning import CheckpointIO

IDS, DIM, BUDGET = 90_000, 32, "2MiB"  # two tables of 11 MiB
ASKED = {"user": np.arange(8), "history": np.arange(24).reshape(8, 3)}


class Ranker(torch.nn.Module):
    """It knows nothing of Embertier."""

    def __init__(self):
        super().__init__()
        self.user, self.history = torch.nn.Embedding(IDS, DIM), torch.nn.EmbeddingBag(IDS, DIM)
        self.top = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(2 * DIM, 1))

    def forward(self, user, history):
        return self.top(torch.cat([self.user(user), self.history(history)], 1)).squeeze(1)


class Clicks(lightning.LightningModule):
    def __init__(self, store, dies_at=None):
        super().__init__()
        self.ranker, self.dies_at = nn.convert(Ranker(), store), dies_at

    def forward(self, user, history):
        return self.ranker(user, history).sigmoid()

    def training_step(self, batch, _):
        if self.global_step == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        user, history = batch
        return torch.nn.functional.binary_cross_entropy(self(user, history), (user % 2).float())

    def configure_optimizers(self):
        return optim.Combined(optim.AdamW(self, 0.05), torch.optim.AdamW(self.parameters(), 0.01))


def train(folder, epochs, dies_at=None):
    """From the last checkpoint, if there is one. Gives the version, and the answer to `ASKED`."""
    lightning.seed_everything(0, verbose=False)
    log = torch.utils.data.TensorDataset(torch.randint(IDS, (4096,)), torch.randint(IDS, (4096, 3)))
    last = Path(folder, "checkpoints/last.ckpt")
    with et.open(Path(folder, "clicks"), ram=BUDGET) as store:
        model = Clicks(store, dies_at)
        trainer = lightning.Trainer(
            plugins=[CheckpointIO(store)],
            callbacks=[ModelCheckpoint(last.parent, save_last=True)],
            max_epochs=epochs,
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = nn.lookahead(torch.utils.data.DataLoader(log, 512, shuffle=True), model)
        trainer.fit(model, loader, ckpt_path=last if last.exists() else None)
        with torch.no_grad():
            return store.version, model.eval()(*map(torch.tensor, ASKED.values())).numpy()


def ask_until(port, is_last):
    """Each version's answers."""
    client, answers = http.InferenceServerClient(f"127.0.0.1:{port}"), {}
    inputs = [http.InferInput(n, v.shape, "INT64").set_data_from_numpy(v) for n, v in ASKED.items()]
    while not any(map(is_last, answers)):
        reply = client.infer("clicks.forward", inputs)
        version = int(reply.get_response()["model_version"])
        answers.setdefault(version, []).append(reply.as_numpy("OUTPUT0"))
        time.sleep(0.005)
    return answers


def main(folder):
    killed = subprocess.run([sys.executable, __file__, folder], check=False)
    assert killed.returncode == -signal.SIGKILL
    first, resumed = train(folder, 2)
    assert np.array_equal(resumed, train(Path(folder, "unbroken"), 2)[1])
    print("The resumed run has the bits of an unbroken one.")

    serve = [sys.executable, "-m", "embertier", "serve", Path(folder, "clicks"), "--ram", BUDGET]
    serve += ["--module", "to_production:Clicks", "--port", "0", "--json"]
    with subprocess.Popen(serve, cwd=Path(__file__).parent, stdout=subprocess.PIPE) as server:
        try:
            port, newest = json.loads(server.stdout.readline())["port"], [None]
            asking = ThreadPoolExecutor().submit(ask_until, port, newest.__contains__)
            newest[0], updated = train(folder, 3)
            answers = asking.result(60)
        finally:
            server.terminate()
    for version, replies in answers.items():
        # Between the two lie the commits of loading and of saving.
        options = {first: [resumed], newest[0]: [updated]}.get(version, [resumed, updated])
        assert any(np.allclose(replies, wanted, atol=1e-6) for wanted in options)
    assert first in answers
    assert not np.allclose(resumed, updated)
    print(f"The server gave {sum(map(len, answers.values()))} answers, each from one checkpoint.")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], 2, dies_at=11)  # in the second epoch
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
