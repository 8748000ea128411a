"""The files of an index, which belong to its table's rows and so to each commit."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np

from embertier.errors import check_format
from embertier.kernels.layout import Array
from embertier.search.calibration import Calibration
from embertier.store.files.folder import Folder
from embertier.store.files.listings import Blob
from embertier.store.tiers.column import Column

FORMAT = 2  # that of an index of signs. One of int8 codes is of format 1
DESCRIPTION, CODES, CHANGED, SAMPLE = "index.json", "index.codes", "index.changed", "index.sample"


def content(folder: Folder, blob: Blob) -> Array:
    return np.frombuffer(folder.read(blob), np.uint8)


def sample_among(folder: Folder, column: Column) -> Array:
    return content(folder, column.files[SAMPLE]).view(np.float32).reshape(-1, column.dim).copy()


@dataclass(frozen=True)
class Description:
    metric: str
    since: int  # the codes have the rows of this version, but for the keys in CHANGED
    k: int  # that the sample was given with
    calibration: Calibration
    bits: int = 8

    @classmethod
    def among(cls, folder: Folder, files: Mapping[str, Blob]) -> "Description":
        fields = json.loads(content(folder, files[DESCRIPTION]).tobytes())
        check_format("the index", fields.pop("format"), FORMAT)
        return cls(**fields | {"calibration": Calibration(**fields["calibration"])})

    def encoded(self) -> bytes:
        fields = {"format": FORMAT, **asdict(self)}
        if self.bits == 8:
            del fields["bits"], fields["calibration"]["bands"]
            fields["format"] = 1
        return json.dumps(fields).encode()
