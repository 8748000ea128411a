"""Copying a store's last commit into a new one, with other dtypes and no training state."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from embertier.errors import BadValueError
from embertier.kernels.cpu import records
from embertier.kernels.layout import RECORD_EXTRA, RECORD_HEAD, Array
from embertier.store.catalog import Catalog
from embertier.store.files.folder import Folder
from embertier.store.files.listings import Blob
from embertier.store.files.manifest import ColumnState, Edit, Version, random_name
from embertier.store.files.segment import keys_in, row_addresses, stamps_in, write_run
from embertier.store.files.shards import DERIVED
from embertier.store.tiers.column import Column
from embertier.store.upkeep import hotset

_COMMIT = 1


def _blank(folder: Folder, column: Column, dtype: str) -> Column:
    state = replace(column.state.without_state(), dtype=dtype, horizon=0, runs=())
    return Column(folder, state, column.number, column.placement)


def _live(column: Column) -> Iterator[Array]:
    return (batch[stamps_in(batch) & 1 == 0] for batch in column.disk.scan())


class Draft:
    """A store at `path` that can show any choice of dtypes, and writes each table's only once.

    Tables keep their identity, so that a checkpoint still goes with them. The source is a reader.
    """

    def __init__(self, source: Catalog, path: Path, replaced: Mapping[str, bytes]) -> None:
        self._source, self._folder = source, Folder(source.folder.storage, path, writable=True)
        self._held = source.folder.map_blobs(source.version.blobs())
        self._written: dict[tuple[str, str], ColumnState] = {}
        write = self._folder.write_blob
        self._files = {
            name: write(replaced[name], ".bin") if name in replaced else self._copy(blob)
            for name, blob in source.version.files.items()
        }

    def _copy(self, blob: Blob) -> Blob:
        return self._folder.write_blob(self._held[blob].whole(blob.crc), Path(blob.name).suffix)

    def row_error(self, table: str, dtype: str, enough: float = math.inf) -> float:
        """The largest change of any row, over that row's length. It stops when over `enough`."""
        column, worst = self._source.table(table).rows, 0.0
        target = _blank(self._folder, column, dtype)
        for batch in _live(column) if dtype != column.state.dtype else ():
            rows = column.decode_records(batch)[1]
            try:
                change = target.rounded(rows) - (rows := rows.astype(np.float64))
            except BadValueError:  # it overflows
                return math.inf
            errors = np.linalg.norm(change, axis=1) / np.linalg.norm(rows, axis=1).clip(1e-300)
            if (worst := float(errors.max(initial=worst))) > enough:
                break
        return worst

    def _column(self, column: Column, dtype: str) -> ColumnState:
        target, state = _blank(self._folder, column, dtype), column.state

        def recoded(batch: Array) -> Array:
            keys, rows = keys_in(batch), batch[:, RECORD_HEAD:]
            if dtype != state.dtype:
                rows = target.encode(keys, column.decode_records(batch)[1])
            out = np.empty((len(keys), target.width + RECORD_EXTRA), np.uint8)
            records.fill(keys, row_addresses(rows), _COMMIT, out)
            return out

        if (state.uid, dtype) not in self._written:
            run = write_run(self._folder, target.width, map(recoded, _live(column)))
            files = {n: self._copy(b) for n, b in state.files.items() if not n.endswith(DERIVED)}
            runs = (run,) if run else ()
            self._written[state.uid, dtype] = replace(target.state, runs=runs, files=files)
        return self._written[state.uid, dtype]

    def show(self, dtypes: Mapping[str, str]) -> None:
        """Make these the store's only commit."""
        source, columns = self._source, {c.state.uid: c for c in self._source.columns()}
        chosen = {table.rows.state.uid: dtypes[name] for name, table in source.tables.items()}
        recoded = source.version.with_columns(
            lambda c: self._column(columns[c.uid], chosen.get(c.uid, c.dtype)), counts=False
        )
        version = Version(meta=recoded.meta, files=self._files)
        self._folder.publish(Edit(version.followed_by(recoded.tables, random_name())))

    def close(self) -> None:
        """The next writer removes the files that were not chosen."""
        try:
            hotset.copy(self._source.folder, self._folder)
        finally:
            self._folder.close()
