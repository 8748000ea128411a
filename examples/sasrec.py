"""Train a small SASRec with a sampled softmax, and test it on each user's last item.

Give it a file whose lines each have a user and then items, numbered from 1 and in order of time.
With none, it makes up a small synthetic log. The last item but one is kept out of training too.
"""

import sys
import tempfile
from pathlib import Path

import torch

import embertier as et
from embertier import nn, optim

DIM, LENGTH, BATCH = 64, 20, 256


class SASRec(torch.nn.Module):
    """Kang and McAuley, 2018. The items' rows are both its input and its output."""

    def __init__(self, table):
        super().__init__()
        self.items = nn.Embedding(table, padding_idx=0)
        self.places = torch.nn.Parameter(torch.zeros(LENGTH, DIM))
        self.enter = torch.nn.Sequential(torch.nn.LayerNorm(DIM), torch.nn.Dropout(0.5))
        self.block = torch.nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, 0.3, batch_first=True)
        self.loss = nn.SampledSoftmax(self.items, uniform=1024)

    def forward(self, keys):
        """For each place, a query for the item after it."""
        ahead = torch.nn.Transformer.generate_square_subsequent_mask(keys.shape[1])
        rows = self.enter(self.items(keys) + self.places[: keys.shape[1]])
        return self.block(rows, ahead, is_causal=True)


def padded(lists, most):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(items[-most:]) for items in lists], True)


if len(sys.argv) == 2 and Path(sys.argv[1]).is_file():
    lines = Path(sys.argv[1]).read_text().splitlines()
    users, epochs = [list(map(int, line.split()[1:])) for line in lines], 30
else:
    users, epochs = ((torch.randint(100, (2000, 1)) + torch.arange(8)) % 100 + 1).tolist(), 3

torch.manual_seed(0)
learnt = sorted((items[:-2] for items in users), key=len)  # so that batches need little padding
batches = [padded(learnt[at : at + BATCH], LENGTH + 1) for at in range(0, len(learnt), BATCH)]

with tempfile.TemporaryDirectory() as folder, et.open(folder) as store:
    model = SASRec(store.create_table("item", DIM))
    optimizer = optim.Combined(
        optim.RowwiseAdagrad(model, lr=0.03), torch.optim.Adam(model.parameters(), lr=0.002)
    )
    for _ in range(epochs):
        for number in torch.randperm(len(batches)):
            keys = batches[number]
            model.loss(model(keys[:, :-1]), keys[:, 1:], exclude=keys).backward()
            optimizer.step()
            optimizer.zero_grad()

    known = [items[:-1] for items in users]
    ends = torch.tensor([min(len(items), LENGTH) - 1 for items in known])
    with torch.no_grad():
        queries = model.eval()(padded(known, LENGTH))[torch.arange(len(users)), ends]
    hits = store.create_index("item").search(queries, k=10, recall=1, exclude=known)

hit_rate = (hits.keys == torch.tensor([items[-1:] for items in users])).any(1).float().mean()
print(f"HR@10 for {len(users):,} users: {hit_rate:.4f}")
assert hit_rate > 0.5 or len(sys.argv) == 2
