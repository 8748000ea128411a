"""Lightning's checkpoints, with the rows in them.

Each checkpoint is a commit with a tag. The tag's name has a hash of the file's path and one of its
content, so a file finds its rows wherever it is moved. What Lightning needs to go on is in that
commit too, and is read from there, since reading the file would mean unpickling it.
"""

import hashlib
import importlib
import importlib.util
import io
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import embertier.nn  # noqa: F401  (says what to install if torch is missing)

# isort: split
import numpy as np
import torch

from embertier.api.store import Store
from embertier.errors import BadTypeError, BadValueError, NotFoundError
from embertier.nn import checkpoint as checkpoints
from embertier.nn import packing
from embertier.store.files.listings import Blob
from embertier.store.system.locations import check_local

__all__ = ["CheckpointIO"]

_PACKAGES = {
    "lightning": "lightning.fabric.plugins",
    "pytorch_lightning": "lightning_fabric.plugins",
}
_ARGUMENTS = "hyper_parameters", "datamodule_hyper_parameters"  # no run needs them to go on
_TAG = "lightning"


def _hash(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _tag_of(path: Path, content: Any) -> str:
    return f"{_TAG}-{_hash(bytes(path.parent.resolve() / path.name))}-{_hash(content)}"


def _tag_now(path: Path) -> str | None:
    """A file that was moved away from this path keeps its own."""
    return _tag_of(path, path.read_bytes()) if path.is_file() else None


def _random_states() -> dict[str, Any]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    states = {"torch": torch.get_rng_state(), "cuda": on_gpus}
    return states | {"numpy": np.random.get_state(), "python": random.getstate()}


def _set_random_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])


class CheckpointIO:
    """A plugin with which each of a trainer's checkpoints holds the store's rows too.

    Loading one takes the store back to it, and the random generators. Removing one frees its rows.
    Each is also what `nn.save(store, module, name=name)` would give, so a server can follow them.

        trainer = lightning.Trainer(plugins=[CheckpointIO(store)])
    """

    def __init__(self, store: Store, *, name: str | None = None) -> None:
        if not isinstance(store, Store):
            raise BadTypeError(f"CheckpointIO takes a store, not {type(store).__name__}")
        if store._backend.is_sharded:
            raise BadValueError(
                "Lightning saves on one rank, and a sharded store commits on all; call nn.save "
                "in a callback instead"
            )
        self._store, self._name, self._file = store, name, packing.file_names(name)[0]
        self._known: set[Blob] = set()
        self._sync = store._backend.status.options.storage.sync
        # Lightning comes as two packages, each of which checks for a base class of its own.
        in_use = [package for package in _PACKAGES if package in sys.modules]
        for package in in_use or filter(importlib.util.find_spec, _PACKAGES):
            importlib.import_module(_PACKAGES[package]).CheckpointIO.register(type(self))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """The file is replaced only after its commit, and an old tag is removed after that."""
        check_local(path)
        if storage_options is not None:
            raise BadValueError("CheckpointIO takes no storage_options")
        store, path, content = self._store, Path(path), io.BytesIO()
        torch.save(checkpoint, content)
        tag, old = _tag_of(path, content.getbuffer()), _tag_now(path)
        rest = {k: v for k, v in checkpoint.items() if k not in _ARGUMENTS or packing.can_pack(v)}
        fields = {"model": rest.pop("state_dict", {}), "kinds": [], "others": []}
        fields |= {checkpoints.LIGHTNING: rest, "random": _random_states()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".checkpoint-", dir=path.parent) as scratch:
            (draft := Path(scratch) / "draft").write_bytes(content.getbuffer())
            self._sync(draft)
            with store._backend.writing():
                files = checkpoints.files_of(store, self._name, fields, self._known)
                store.commit(files=files, tag=tag)
                self._known = {store._backend.status.version.files[self._file]}
            draft.replace(path)
        if old != tag:
            self._untag(path, old)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Writes that are not committed are dropped. Tensors come on the CPU."""
        check_local(path)
        store, status = self._store, self._store._backend.status
        ending = _hash(Path(path).read_bytes())
        if not (tags := [t for t in store.tags if t.startswith(_TAG) and t.endswith(ending)]):
            raise NotFoundError(
                f"{store.path} has no rows for {path}: it was saved with another store or without "
                "this plugin, or it is a copy of a checkpoint that has been removed"
            )
        tag = max(tags, key=store.tags.__getitem__)
        with status.unchanging:
            version = status.tagged(tag)
            saved = packing.unpacked(status, version, self._name)
        checkpoints.go_back(store, version, tag, self._name, unasked=True)
        self._known = {version.files[self._file]}
        _set_random_states(saved["random"])
        weights = {"state_dict": saved["model"]} if saved["model"] else {}
        return {**saved[checkpoints.LIGHTNING], **weights}

    def remove_checkpoint(self, path: Any) -> None:
        tag = _tag_now(Path(path))
        Path(path).unlink(missing_ok=True)
        self._untag(Path(path), tag)

    def teardown(self) -> None:
        """The store stays open."""

    def _untag(self, path: Path, tag: str | None) -> None:
        if tag and tag in self._store.tags:
            self._sync(path.parent)  # or a power cut could bring back a file whose rows are gone
            self._store.untag(tag)
