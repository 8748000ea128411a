"""`samples`: the synthetic files that the manual's examples read."""

import filecmp
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument

from embertier.cli import options, output
from embertier.errors import BadValueError

_KEYS = np.arange(300)
_AISLES = "bakery", "dairy", "drinks", "frozen", "produce"


def _writers() -> dict[str, Callable[[Path], object]]:
    import pyarrow as pa
    from pyarrow import csv, parquet

    from embertier.formats import synthetic

    def table(**columns: Any) -> Callable[[Path], object]:
        return partial(csv.write_csv, pa.table(columns))

    random, products = np.random.default_rng(0), np.arange(100 * len(_AISLES))
    rows, trace = random.normal(size=(len(_KEYS), 64)), synthetic.power_law(random, 300, 10_000)
    rows, genres = rows.astype(np.float32), np.resize(["Western|Drama", "Comedy"], len(_KEYS))
    hps = {"models": [{"model": "dlrm", "sparse_files": ["hps-table"], "hit_rate_threshold": 1}]}
    writers: dict[str, Callable[[Path], object]] = {
        "vectors.npy": lambda path: np.save(path, rows),
        "vectors.tsv": lambda p: np.savetxt(p, np.c_[rows, _KEYS], ["%f"] * 64 + ["%d"], "\t"),
        "items.parquet": partial(parquet.write_table, pa.table({"key": _KEYS, "row": list(rows)})),
        "keys.npy": lambda path: np.save(path, trace),
        "movies.csv": table(movieId=_KEYS, genres=genres),
        "products.csv": table(product_id=products, aisle=np.repeat(_AISLES, 100)),
        "purchases.csv": partial(synthetic.write_purchases, customers=2000, days=range(20)),
        "purchases-today.csv": partial(synthetic.write_purchases, customers=2010, days=[20]),
        "hps.json": lambda path: path.write_text(json.dumps(hps)),
        "hps-table/key": _KEYS.tofile,
        "hps-table/emb_vector": rows.tofile,
    }
    for seed, name in enumerate(["clicks.tsv", "held-out.tsv", "tuesday.tsv"]):
        writers[name] = partial(synthetic.write_clicks, rows=500, seed=seed)
    for seed, name in enumerate(["ratings.csv", "next-week.csv", "today.csv"]):
        writers[name] = partial(
            synthetic.write_interactions, users=30, items=100, length=8, seed=seed
        )
    return writers


def samples(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to write them.")] = Path(),
    as_json: options.Json = False,
) -> None:
    """Write the small synthetic files that the manual's examples read. It overwrites no others."""
    writers = _writers()
    with tempfile.TemporaryDirectory() as scratch:
        for name, write in writers.items():
            (draft := Path(scratch, name)).parent.mkdir(exist_ok=True)
            write(draft)
            if (path := folder / name).exists() and not filecmp.cmp(draft, path, shallow=False):
                raise BadValueError(f"{path} exists and differs; write the samples in a new folder")
        for name in writers:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(scratch, name), folder / name)
    output.show(as_json, {"files": list(writers)}, f"Wrote {len(writers)} synthetic files.")
