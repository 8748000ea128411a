"""The binary formats of vectors, by name. A name is also the suffix of such files."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from embertier.errors import BadValueError
from embertier.formats import headerless, npy, parquet, safetensors, state_dict, word2vec
from embertier.formats.batches import Batch, Export, Reading

Reader = Callable[[Path, Reading], Iterator[Batch]]
Writer = Callable[[Path, Export], None]
_FASTTEXT = (793712314).to_bytes(4, "little")


def _read_bin(path: Path, reading: Reading) -> Iterator[Batch]:
    """Torch, word2vec and big-ann all call their files .bin, but each begins in its own way."""
    with pa.input_stream(str(path)) as file:
        head = file.read(32)
    if word2vec.COUNTS_LINE.match(head):
        return word2vec.read(path, reading)
    value_bytes = headerless.big_ann_value_bytes(path)
    if value_bytes == 4:
        return headerless.read_big_ann(path, reading, "<f4")
    if head.startswith(state_dict.MAGICS):
        return state_dict.read(path, reading)
    if value_bytes == 1:
        raise BadValueError("its bytes may have signs or not; pass --format i8bin or u8bin")
    if head.startswith(_FASTTEXT):
        raise BadValueError("it is a fastText model; import the .vec file of its vectors")
    raise BadValueError(
        "it is cut short, or is none of torch's, word2vec's and big-ann's .bin files; "
        "say what it is with --format"
    )


BINARY: dict[str, tuple[Reader, Writer | None]] = {
    "npy": (npy.read_npy, npy.write_npy),
    "npz": (npy.read_npz, npy.write_npz),
    **dict.fromkeys(("parquet", "pq"), (parquet.read, parquet.write)),
    **dict.fromkeys(("arrow", "feather", "ipc"), (parquet.read, parquet.write_arrow)),
    "safetensors": (safetensors.read, safetensors.write),
    **dict.fromkeys(("pt", "pth", "ckpt"), (state_dict.read, state_dict.write)),
    "bin": (_read_bin, state_dict.write),
    "fvecs": (partial(headerless.read_vecs, dtype="<f4"), headerless.write_fvecs),
    "bvecs": (partial(headerless.read_vecs, dtype="u1"), None),
    "fbin": (partial(headerless.read_big_ann, dtype="<f4"), headerless.write_fbin),
    "f16bin": (partial(headerless.read_big_ann, dtype="<f2"), None),
    "u8bin": (partial(headerless.read_big_ann, dtype="u1"), None),
    "i8bin": (partial(headerless.read_big_ann, dtype="i1"), None),
}
