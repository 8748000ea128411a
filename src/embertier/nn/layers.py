"""Embedding and EmbeddingBag, and what all layers share."""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from embertier.api.backend import Backend
from embertier.api.keys import as_keys
from embertier.api.table import Table
from embertier.api.values import is_mean, real_number
from embertier.errors import BadTypeError, BadValueError, StateError
from embertier.nn import device_bags, operators
from embertier.nn.bags import as_bags, singles
from embertier.nn.device_bags import DeviceBags
from embertier.nn.handles import TO_COPY, TO_SET, link_of, make_handle
from embertier.nn.pairing import Pairing, Unloaded, check_state, state_of
from embertier.nn.pooling import DevicePooler, Pooler, pool
from embertier.store.options import whole_number
from embertier.store.upkeep.warming import Coming
from embertier.train.bags import Bags
from embertier.train.passes import Call
from embertier.train.vocabulary import MAX_MIN_COUNT, Vocabulary

STATE_KEY = "store_state"
# Gives each table's ids, by its place in the layer, from some of the inputs of a call.
IdFinder = Callable[..., list[tuple[int, Coming]]]


def as_vocabulary(
    seed: Any, init_range: Any, min_count: Any, expire_after: Any, hash_rows: Any
) -> Vocabulary:
    if hash_rows is not None and (min_count != 1 or expire_after is not None):
        raise BadValueError(
            "hash_rows fixes the rows, so it goes with no min_count or expire_after"
        )
    return Vocabulary(
        whole_number(seed, "seed", -(2**63), 2**64 - 1),
        real_number(init_range, "init_range", 0, 1e4),
        whole_number(min_count, "min_count", 1, MAX_MIN_COUNT),
        None if expire_after is None else whole_number(expire_after, "expire_after", 1, 2**62),
        None if hash_rows is None else whole_number(hash_rows, "hash_rows", 1, 2**62),
    )


def check_table(table: object) -> None:
    if not isinstance(table, Table):
        raise BadTypeError(
            f'a layer takes tables of a store, as in store["item"], not {table!r:.60}'
        )


class Layer(torch.nn.Module):
    """A module with a handle for each of its tables. Its state names their rows, and holds none."""

    def __init__(self, tables: Sequence[tuple[Table, Vocabulary]], local: bool) -> None:
        super().__init__()
        self._handles = [make_handle(*table) for table in tables]
        for i, handle in enumerate(self._handles):
            self.register_parameter(f"table_{i}", handle)
        self._links, self._local = list(map(link_of, self._handles)), local
        self._pairing: Pairing | Unloaded | None = None
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._poolers: list[Pooler] = []
        self._on_device: DevicePooler | None = None
        self._calls: deque[tuple[IdFinder, tuple[Any, ...]]] | None = None  # while it is watched

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"the rows of table {self._links[0].table.name!r} are in the store, so its layer "
                "has no `weight`. To read some, call the layer or table.lookup(); to score all, "
                f"use an index; to set them, {TO_SET}"
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            message = "setting `weight` does not reach a layer's rows; to share them, build both "
            warnings.warn(f"{message}layers on one table, and to set them, {TO_SET}", stacklevel=2)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise BadTypeError(
            f"a copy of this layer would share table {self._links[0].table.name!r}; build a "
            f"second model on the same table, use nn.to_torch(model), or {TO_COPY}"
        )

    def _describe(self, kind: str, **options: Any) -> None:
        """With the options that bear on reading."""
        self._text = operators.describe(self, kind, [link.table for link in self._links], options)

    def _is_operator(self, *inputs: Any) -> bool:
        if not torch.compiler.is_compiling():
            return False
        if self.training:
            if torch.compiler.is_exporting():
                raise StateError("a layer is exported only in eval mode; call model.eval() first")
            return False
        return all(value is None or torch.is_tensor(value) for value in inputs)

    def _as_operator(self, form: str, inputs: list[Any], shape: list[int]) -> torch.Tensor:
        """It calls `_run` with the form and the inputs."""
        learns = torch.is_grad_enabled() and any(handle.requires_grad for handle in self._handles)
        anchor = self._anchor if learns and not torch.compiler.is_exporting() else None
        given = [x for x in inputs if x is not None], [x is not None for x in inputs]
        like, rows = self._handles[0], operators.pool(self._text, form, *given, shape, anchor)
        placed: torch.Tensor = rows.to(rows.device if like.is_cpu else like.device, like.dtype)
        return placed

    def _report(self, find_ids: IdFinder, *inputs: Any) -> None:
        """As a call begins."""
        if self._pairing:
            self._pairing.check()
        if self._calls is not None:
            self._calls.append((find_ids, inputs))

    def _serve(self, features: list[int], means: list[bool]) -> None:
        """Say how many features each table pools, and how."""
        if DevicePooler.suits(self._handles):
            self._on_device = DevicePooler(self._handles, features, means)

    def _pools_on(self, given: Any) -> torch.device | None:
        """The tables' GPU, if that is where the rows are wanted for some input."""
        if pooler := self._on_device:
            like = self._handles[0]
            if (getattr(given, "device", None) if like.is_cpu else like.device) == pooler.device:
                return pooler.device
        return None

    def _staying(self, keys: Any, offsets: Any, weights: Any, features: int) -> DeviceBags | None:
        device = self._pools_on(keys)
        return device_bags.staying(device, keys, offsets, weights, features) if device else None

    def _pool_on_device(
        self, bags: Bags | DeviceBags, features: int, chosen: list[int], padding: int | None = None
    ) -> torch.Tensor | None:
        """[batch, the sum of the dims], or None if the host has a part in this pass."""
        if isinstance(given := bags, Bags):
            device = self._pools_on(given)
            if not (sent := device and device_bags.sent(device, given, features)):
                return None
            given = sent
        assert self._on_device
        pooled = self._on_device.pool(given, chosen, padding, self.training, self._local)
        return pooled.to(self._handles[0].dtype)

    def _pool(self, inputs: Sequence[tuple[Pooler, Bags]]) -> list[torch.Tensor]:
        """All the groups of one store go through it together."""
        like, results = self._handles[0], dict[Pooler, torch.Tensor]()
        by_store = defaultdict[Backend, dict[Pooler, Call]](dict)
        for pooler, bags in inputs:
            if not like.is_cpu:  # the module was moved, and its keys need not follow
                bags = replace(bags, device=like.device)
            by_store[pooler.backend][pooler] = pooler.call(bags, self.training, self._local)
        for calls in by_store.values():
            results.update(zip(calls, pool(list(calls), list(calls.values())), strict=True))
        return [results[pooler].to(like.dtype) for pooler, _ in inputs]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + STATE_KEY] = state_of(self._links)

    def _load_from_state_dict(
        self, state: Any, prefix: str, _metadata: Any, _strict: bool, *reports: list[str]
    ) -> None:
        missing, unexpected, key = *reports[:2], prefix + STATE_KEY
        unexpected += [name for name in state if name.startswith(prefix) and name != key]
        if key in state:
            check_state(self._links, state[key])
            backend, self._pairing = self._links[0].table._backend, None
            if not backend.status.is_writable:
                self._pairing = Pairing(self._links, backend, None)
            return
        missing.append(key)
        if any(name.startswith(prefix) and name.endswith("weight") for name in state):
            warnings.warn(
                f"load_state_dict does not reach the rows of table {self._links[0].table.name!r}; "
                "load a plain model's weights before nn.convert",
                stacklevel=2,
            )


class _OneTable(Layer):
    def __init__(
        self, table: Table, mean: bool, padding_idx: Any, words: Vocabulary, local: bool
    ) -> None:
        check_table(table)
        super().__init__([(table, words)], local)
        self.table, self.embedding_dim = table, table.dim
        self._poolers, self._padding = [Pooler(self._handles, [1], mean)], None
        self._serve([1], [mean])
        if padding_idx is not None:
            keys, shape, _ = as_keys(padding_idx, table.key_type)
            if shape:
                raise BadTypeError(f"padding_idx must be one key, not {padding_idx!r:.60}")
            self._padding = int(keys[0])
        self._options = {"padding_idx": self._padding, "hash_rows": words.hash_rows}
        self._is_direct = not (self._on_device or words.hash_rows or table._backend.is_sharded)

    def _only_reads(self, keys: Any) -> bool:
        """Whether the table itself gives the answer, which is quicker for a small batch."""
        if not self._is_direct or type(keys) is not torch.Tensor or not keys.is_cpu:
            return False
        handle = self._handles[0]
        learns = torch.is_grad_enabled() and handle.requires_grad
        return not learns and handle.is_cpu and handle.dtype == torch.float32

    def _pooled(self, bags: Any) -> torch.Tensor:
        """[batch, dim]"""
        pooled = self._pool_on_device(bags, 1, [0], self._padding) if self._on_device else None
        if pooled is not None:
            return pooled
        return self._pool([(self._poolers[0], bags.without(self._padding))])[0].squeeze(1)

    def _ids(self, keys: Any) -> list[tuple[int, Coming]]:
        return [(0, device_bags.coming(self._links[0], keys))]

    def collision_rate(self) -> float:
        """With `hash_rows`: the share of all ids seen in training that came to a row in use."""
        return self.table._backend.training.hashing(self.table.name).collision_rate

    def extra_repr(self) -> str:
        return repr(self.table)


class Embedding(_OneTable):
    """`torch.nn.Embedding` over a table. Any key is valid, and gets its row on first sight.

    A new row is drawn evenly from ±`init_range`, by `seed`, the table's name and the key alone.
    In `eval()` mode or under `no_grad`, an unknown key gets the table's default instead. The key
    `padding_idx` gives zeros and has no row.

    A key gets its row only when seen `min_count` times, and loses it when unseen for
    `expire_after` steps. Or all keys share `hash_rows` rows. `local` lets each rank of a process
    group train a table of its own.

        items = nn.Embedding(store.create_table("item", dim=64, exist_ok=True))
    """

    def __init__(
        self,
        table: Table,
        *,
        seed: int = 0,
        padding_idx: int | str | None = None,
        init_range: float = 0.05,
        min_count: int = 1,
        expire_after: int | None = None,
        hash_rows: int | None = None,
        local: bool = False,
    ) -> None:
        words = as_vocabulary(seed, init_range, min_count, expire_after, hash_rows)
        super().__init__(table, False, padding_idx, words, local)
        self._describe("Embedding", **self._options)

    def forward(self, keys: Any) -> torch.Tensor:
        """Rows of shape `keys.shape + (dim,)`."""
        if self._is_operator(keys):
            return self._as_operator("", [keys], [*keys.shape, self.embedding_dim])
        rows: torch.Tensor = self._run("", [keys])
        return rows

    @torch.compiler.disable
    def _run(self, _form: str, inputs: Sequence[Any]) -> torch.Tensor:
        self._report(self._ids, keys := inputs[0])
        if self._only_reads(keys):
            rows = self.table.lookup(flat := as_keys(keys, "int").flat)
            if self._padding is not None:
                rows[flat == self._padding] = 0
            return torch.from_numpy(rows.reshape(*keys.shape, self.embedding_dim))
        if (
            self._on_device
            and torch.is_tensor(keys)
            and (staying := self._staying(keys.reshape(-1, 1), None, None, 1))
        ):
            return self._pooled(staying).view(*keys.shape, self.embedding_dim)
        bags, shape = singles(keys, self.table.key_type)
        return self._pooled(bags).view(*shape, self.embedding_dim)


class EmbeddingBag(_OneTable):
    """`torch.nn.EmbeddingBag` over a table, with the options of `Embedding`.

    `mode` is "sum" or "mean". The key `padding_idx` is left out of its bag.

        bags = nn.EmbeddingBag(store["item"])(keys, offsets)
    """

    def __init__(
        self,
        table: Table,
        mode: str = "sum",
        *,
        seed: int = 0,
        padding_idx: int | str | None = None,
        init_range: float = 0.05,
        min_count: int = 1,
        expire_after: int | None = None,
        hash_rows: int | None = None,
        local: bool = False,
    ) -> None:
        words = as_vocabulary(seed, init_range, min_count, expire_after, hash_rows)
        super().__init__(table, is_mean(mode), padding_idx, words, local)
        self._mode = "mean" if is_mean(mode) else "sum"
        self._describe("EmbeddingBag", mode=self._mode, **self._options)

    def forward(
        self, keys: Any, offsets: Any = None, per_sample_weights: Any = None
    ) -> torch.Tensor:
        """A row for each bag. `offsets` is as in `Table.pool`; keys [bags, length] need none."""
        if self._is_operator(*(inputs := [keys, offsets, per_sample_weights])):
            size = keys.shape[0] if offsets is None else offsets.shape[0] - 1
            return self._as_operator("", inputs, [size, self.embedding_dim])
        rows: torch.Tensor = self._run("", inputs)
        return rows

    @torch.compiler.disable
    def _run(self, _form: str, inputs: Sequence[Any]) -> torch.Tensor:
        keys, offsets, weights = inputs
        self._report(self._ids, keys)
        if staying := self._staying(keys, offsets, weights, 1):
            return self._pooled(staying)
        bags = as_bags(keys, offsets, weights, self.table.key_type)
        if weights is None and self._only_reads(keys):
            bags = bags.without(self._padding)
            return torch.from_numpy(self.table.pool(bags.ids, bags.offsets, self._mode))
        return self._pooled(bags)


operators.MAKERS["Embedding"] = lambda tables, **options: Embedding(*tables, **options)
operators.MAKERS["EmbeddingBag"] = lambda tables, **options: EmbeddingBag(*tables, **options)
