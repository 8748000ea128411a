"""Storage for tests: a disk in memory that can lose power, and faults on any storage."""

import errno
import io
import tempfile
import threading
from contextlib import contextmanager
from copy import copy

from embertier.errors import LockedError
from embertier.store.files.storage import LOCK, Entry, MappedFile


class _File(io.BytesIO):
    synced, names = b"\0" * 7, 0

    def close(self):
        """Its content outlives its writer."""


class _Folder:
    def __init__(self):
        self.entries, self.synced = {}, {}
        self.unsynced = []  # changes of names, each of which lands whole or not at all

    def change(self, names):
        self.unsynced.append(names)
        for name, node in names.items():
            if isinstance(old := self.entries.pop(name, None), _File):
                old.names -= 1
            if node is not None:
                self.entries[name] = node
            if isinstance(node, _File):
                node.names += 1


def _locked(method):
    def call(self, *arguments):
        with self._turn:
            return method(self, *arguments)

    return call


class MemoryDisk:
    """It knows what was synced."""

    def __init__(self):
        self._root, self._locks, self._turn = _Folder(), set(), threading.RLock()

    @_locked
    def after_power_cut(self, luck, dice):
        """Another disk. `luck` is the share of unsynced changes to folders that it has."""
        survivors = {}

        def survivor(node):
            if id(node) in survivors:
                return survivors[id(node)]
            if isinstance(node, _File):
                new = _File(node.synced)
                new.synced = node.synced
            else:
                new, names = _Folder(), copy(node.synced)
                for change in node.unsynced:
                    names |= change if dice.random() < luck else {}
                new.change({name: survivor(kept) for name, kept in names.items() if kept})
                new.synced, new.unsynced = copy(new.entries), []
            return survivors.setdefault(id(node), new)

        disk = MemoryDisk()
        disk._root = survivor(self._root)
        return disk

    def _find(self, path):
        node = self._root
        for name in path.parts[1:]:
            node = getattr(node, "entries", {}).get(name)
        return node

    def _node(self, path):
        if (node := self._find(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        return node

    @_locked
    def entry(self, path):
        if isinstance(node := self._find(path), _File):
            return Entry(len(node.getvalue()), False, node.names > 1, node)
        return node and Entry(0, True, False, node)

    @_locked
    def names(self, folder):
        return list(getattr(self._find(folder), "entries", ()))

    @_locked
    def open(self, path):
        return io.BytesIO(self._node(path).getvalue())

    def map(self, path, size):
        return MappedFile(path, size, self.open(path).read())

    @_locked
    def create(self, path):
        self._node(path.parent).change({path.name: (file := _File())})
        return file

    def scratch(self, folder):
        return tempfile.TemporaryFile()

    @_locked
    def make_folder(self, path):
        if not self._find(path):
            self.make_folder(path.parent)
            self._node(path.parent).change({path.name: _Folder()})

    @_locked
    def link(self, source, target):
        self._node(target.parent).change({target.name: self._node(source)})

    @_locked
    def rename(self, source, target):
        assert source.parent == target.parent
        self._node(source.parent).change({source.name: None, target.name: self._node(source)})

    @_locked
    def remove(self, path):
        if self._find(path):
            self._node(path.parent).change({path.name: None})

    @_locked
    def sync(self, path):
        if isinstance(node := self._node(path), _File):
            node.synced = node.getvalue()
        else:
            node.synced, node.unsynced = copy(node.entries), []

    @contextmanager
    def lock(self, folder, token=""):
        if folder in self._locks:
            raise LockedError(f"{folder} is open for writing")
        self._locks.add(folder)
        self.create(folder / LOCK).write(token.encode())
        try:
            yield
        finally:
            self._locks.remove(folder)

    def warn_reader(self, folder):
        """Its readers hold copies."""


class Faulty:
    """Another storage. `before` gets the name of each call that changes it, and may raise."""

    def __init__(self, storage, before, calls=("sync", "rename", "link", "remove", "make_folder")):
        self._storage, self._before, self._calls = storage, before, calls

    def __getattr__(self, name):
        if name in self._calls:
            self._before(name)
        return getattr(self._storage, name)

    @contextmanager
    def create(self, path):
        self._before("create")
        with self._storage.create(path) as file:
            yield Faulty(file, self._before, ("write",))
