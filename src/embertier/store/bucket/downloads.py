"""Getting a URL's files into a local folder, each checked, and going on where a kill left off."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from embertier.errors import CorruptionError, storage_errors
from embertier.store.bucket import transfers
from embertier.store.bucket.client import Bucket
from embertier.store.bucket.contents import File, Piece, damaged_at, pieces_of, read_piece, size_of
from embertier.store.bucket.transfers import Progress
from embertier.store.files.listings import Blob
from embertier.store.files.mapping import map_file
from embertier.store.files.segment import SegmentFile
from embertier.store.files.shards import DATA
from embertier.store.options import Options

_PART = ".part"


class _Download:
    """It grows as a `.part`, which ends with a byte for each piece to say that it is written."""

    def __init__(self, bucket: Bucket, folder: Path, file: File, keeps: bool) -> None:
        self._bucket, self._file, self._keeps = bucket, file, keeps
        self._path, self._part = folder / file.name, folder / (file.name + _PART)
        self._size = size_of(file)
        self._all, marks = pieces_of(file.name, self._size), b""
        if self._part.exists():
            with self._part.open("rb") as part:
                part.seek(self._size)
                marks = part.read()
                if not marks and part.seek(0, os.SEEK_END) == self._size:  # they were cut off
                    marks = b"\1" * len(self._all)
        self.pieces = [p for p in self._all if not any(marks[p.number : p.number + 1])]
        self._moves = count(1)

    def moves(self) -> Iterator[Callable[[], int]]:
        self._part.touch()
        pieces: list[Piece | None] = [*self.pieces] or [None]  # if only its check is left
        return (partial(self._move, piece) for piece in pieces)

    def _write(self, piece: Piece) -> None:
        content = read_piece(self._bucket, piece)
        with self._part.open("r+b") as part:
            part.seek(piece.start)
            part.write(content)
            part.seek(self._size + piece.number)
            part.write(b"\1")

    def _move(self, piece: Piece | None) -> int:
        with storage_errors(self._part):
            if piece:
                self._write(piece)
            if next(self._moves) >= len(self.pieces):
                self._finish()
        return piece.size if piece else 0

    def _is_sound(self) -> bool:
        os.truncate(self._part, self._size)
        mapped = map_file(self._part, self._size)
        try:
            if isinstance(self._file, Blob):
                mapped.whole(self._file.crc)
            else:
                SegmentFile(lambda *_: mapped, self._file).verify()
        except CorruptionError:
            return False
        return True

    def _finish(self) -> None:
        """Damage on the way, or from a power cut since, is mended by a second try."""
        if not self._is_sound():
            for piece in self._all:
                self._write(piece)
            if not self._is_sound():
                self._part.unlink()
                raise damaged_at(self._bucket, f"{DATA}/{self._file.name}.*", "a checksum fails")
        if not self._keeps:
            self._part.unlink()
            return
        Options.storage.sync(self._part)
        self._part.replace(self._path)


def download(
    bucket: Bucket, files: Iterable[File], folder: Path, progress: Progress, keeps: bool = True
) -> int:
    """Leave just these in the folder, or only check them. Gives the bytes that this took."""
    wanted = {file.name: file for file in files}
    with storage_errors(folder):
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            if path.name.removesuffix(_PART) not in wanted:
                path.unlink()
        downloads = [
            _Download(bucket, folder, file, keeps)
            for name, file in wanted.items()
            if not (folder / name).exists()
        ]
        total = sum(piece.size for download in downloads for piece in download.pieces)
        transfers.run((move for d in downloads for move in d.moves()), total, progress)
    return total
