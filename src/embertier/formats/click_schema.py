"""Which columns of a click log are its label, its dense values and its ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embertier.errors import BadValueError
from embertier.formats import cells, columns, text
from embertier.formats.cells import Kind
from embertier.formats.columns import position
from embertier.formats.tabular import TableFile

LABEL_NAMES = ("label", "click", "clicked", "is_click", "clk", "target", "y")
CRITEO = [*(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
_CRITEO_DENSE, _CRITEO_LABEL = 13, "label"
_ID_NAME = re.compile(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$")
_FLAGS = {"dense": "dense", "ids": "ids", "lists": "lists", "ignore": "ignored"}  # and their roles
_DECLARED = {"token": "ids", "token_seq": "lists", "float": "dense", "float_seq": "ignored"}
_SPARSE = {
    "libffm": r"[-+.,0-9]+([ \t]+[0-9]+:[0-9]+:[-+.0-9e]+)+\s*",
    "libsvm": r"[-+.,0-9]+([ \t]+(qid|[0-9]+):[-+.0-9e]+)+\s*(#.*)?",
    "Vowpal Wabbit": r"[-+]?[0-9.]+( [^|,\t]*)? '?\w*\|\w*(:[0-9.]+)? [^|,\t]+(\|\S.*)?",
}
_NUMERIC = Kind.EMPTY, Kind.WHOLE, Kind.FRACTION


@dataclass
class Schema:
    """With no header, a column's name is its position from 0. Criteo's have their usual names."""

    columns: list[str]  # all of the first file's, in its order
    is_criteo: bool
    label: str
    dense: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)  # those of `ids` that have several in a row
    ignored: list[str] = field(default_factory=list)
    header: list[str] = field(default_factory=list)  # the first file's own names, if it had any
    gaps: dict[str, str] = field(default_factory=dict)  # what else cuts a list, as "^" does

    @property
    def known(self) -> list[str]:
        return [*self.columns, *self.header, *LABEL_NAMES]

    @property
    def tables(self) -> list[str]:
        """A table's name for each column of ids."""
        names: list[str] = []
        for column in self.ids:
            name = re.sub(r"[^\w-]", "_", column)[:100]
            while name in names:
                name += "_"
            names.append(name)
        return names

    def describe(self) -> list[str]:
        singles = [name for name in self.ids if name not in self.lists]
        roles = {"Label": [self.label], "Dense": self.dense, "Ids": singles}
        roles |= {"Lists of ids": self.lists, "Ignored": self.ignored}
        lines = [f"{role}: {', '.join(names)}" for role, names in roles.items() if names]
        return ["This is Criteo's layout."] * self.is_criteo + lines


@dataclass
class Roles:
    """The columns that the user named. An entry may name several, as "a,b"."""

    label: str | None = None
    dense: Sequence[str] = ()
    ids: Sequence[str] = ()
    ignore: Sequence[str] = ()
    lists: Sequence[str] = ()

    @property
    def known(self) -> list[str]:
        given = ",".join([self.label or "", *self.dense, *self.ids, *self.ignore, *self.lists])
        return [*filter(None, given.split(",")), *LABEL_NAMES]


class _Sample:
    """The first rows of a log, and what each column seems to hold."""

    def __init__(self, log: TableFile) -> None:
        self.columns, self.names = log.sample(), log.labels
        self.kinds = list(map(cells.kind_of, self.columns))

    def is_label(self, i: int) -> bool:
        if self.kinds[i] not in (*_NUMERIC, Kind.TEXT) or "binary" in str(self.columns[i].type):
            return False
        values = cells.labels(self.columns[i])
        odd = np.isnan(values) | ((values < 0) & (values == 0).any())
        return 2 * int(odd.sum()) <= len(odd)

    def as_criteo(self, has_header: bool) -> list[str] | None:
        """Criteo's name for each column, or "". A row number and a label may stand beside them."""
        kinds, size = self.kinds, len(self.kinds)
        for lead in (1, 2, 0):
            stop = lead + len(CRITEO)
            dense, ids = kinds[lead:][:_CRITEO_DENSE], kinds[lead + _CRITEO_DENSE : stop]
            after = [i for i in range(stop, size) if kinds[i] != Kind.EMPTY]
            labels = [i for i in (*range(min(lead, size)), *after) if self.is_label(i)][-1:]
            if not ids or any(kind not in _NUMERIC for kind in dense) or after not in ([], labels):
                continue
            if Kind.TEXT in ids:  # in text, the last cells of every row may be left out
                fits = ids[0] != Kind.WHOLE and (size >= stop or not has_header)
                fits &= size >= stop or self._is_hex(lead + _CRITEO_DENSE)
            else:
                fits = size >= stop and (bool(labels) or lead < 2)
            if fits and all(kind in (Kind.EMPTY, Kind.WHOLE, Kind.TEXT) for kind in ids):
                names = [""] * lead + CRITEO + [""] * (size - stop)
                return [_CRITEO_LABEL if i in labels else name for i, name in enumerate(names)]
        return None

    def _is_hex(self, i: int) -> bool:
        return self.kinds[i] == Kind.TEXT and all(
            len(cell) in (0, 8) and not cell.strip("0123456789abcdef")
            for cell in self.columns[i][:100].to_pylist()
        )


def sparse_format(log: TableFile) -> str | None:
    """The name of the format, if most lines have a label and then pairs in any order."""
    lines = text.lines_of(log.layout.head.strip() if log.layout else "")
    return next((name for name, line in _SPARSE.items() if cells.share(lines, line) > 0.5), None)


def _check_not_sparse(log: TableFile) -> None:
    if name := sparse_format(log):
        raise BadValueError(
            f"{log.path} is in the sparse format of {name}, which cannot be read; save it as CSV "
            "or Parquet, with a column for each field"
        )


def _criteo_names(log: TableFile, sample: _Sample, former: dict[str, str]) -> list[str] | None:
    """Names decide if they are all Criteo's, or all an earlier file's. Otherwise the shape does."""
    shaped = sample.as_criteo(bool(log.names))
    for meanings in (former, dict(zip(CRITEO, CRITEO, strict=True))):
        folded = {name.casefold(): meaning for name, meaning in meanings.items()}
        names = [folded.get(name.casefold(), "") for name in sample.names]
        others = [i for i, name in enumerate(names) if name not in CRITEO]
        if log.names and set(CRITEO) <= set(names) and (former or len(others) <= 2):
            labels = [i for i in others if sample.is_label(i)]
            if labels and _CRITEO_LABEL not in names:
                names[labels[-1]] = _CRITEO_LABEL
            return names
    return shaped


def infer(log: TableFile, roles: Roles) -> Schema:
    _check_not_sparse(log)
    sample = _Sample(log)
    criteo = _criteo_names(log, sample, {})

    def find(name: str, flag: str) -> list[int]:
        if (place := position(name.strip(), sample.names, criteo or ())) is not None:
            return [place]
        if "," in name and flag != "--label":
            return [place for part in name.split(",") if part.strip() for place in find(part, flag)]
        have = ", ".join(sample.names) if log.names else f"no header, so use 0 to {log.width - 1}"
        raise BadValueError(f"{flag} names the column {name!r}, but {log.path} has {have}")

    at = _label(log, sample, criteo) if roles.label is None else find(roles.label, "--label")[0]
    told = {at: "label"}
    for flag, role in _FLAGS.items():
        for place in (place for name in getattr(roles, flag) for place in find(name, f"--{flag}")):
            if told.setdefault(place, role) != role:
                raise BadValueError(f"column {sample.names[place]!r} is {told[place]} and {role}")
    if criteo and criteo[at] != _CRITEO_LABEL:
        criteo = None
    if criteo and any(not criteo[i] for i, role in told.items() if role != "ignored"):
        criteo = None
    names = criteo or sample.names
    schema = Schema(names, bool(criteo), names[at], header=sample.names if log.names else [])
    for i, name in enumerate(names):
        kind = sample.kinds[i] if i < len(sample.kinds) else Kind.EMPTY
        declared = log.types.get(name, "")
        role = told.get(i) or _DECLARED.get(declared) or _role(name, kind, bool(criteo))
        has_pairs = i < len(sample.columns) and role == "ids" and _has_pairs(sample.columns[i])
        if has_pairs and i not in told and kind == Kind.FRACTION and not criteo:
            raise BadValueError(
                f"in {log.path}, the commas in {name!r} may mark thousands or lists; save ids "
                "with no thousands separator, or name the column with --lists or --dense"
            )
        if kind == Kind.LIST and i in told and cells.gap_of(sample.columns[i]):
            kind = Kind.TEXT  # with --ids, "A4 B5" is one id
        if role == "lists" or (role == "ids" and not declared and (has_pairs or kind == Kind.LIST)):
            gap = " " if declared else cells.gap_of(sample.columns[i], role == "lists")
            schema.lists, schema.gaps[name], role = [*schema.lists, name], gap, "ids"
        if i != at and (name or i < len(sample.names)):
            getattr(schema, role).append(name or sample.names[i] or f"the unnamed column {i}")
    used = [schema.label, *schema.dense, *schema.ids]
    if twice := [name for name in used if names.count(name) > 1]:
        raise BadValueError(f"{log.path} has several columns named {twice[0]!r}; rename them")
    if not schema.ids:
        raise BadValueError(f"{log.path} has no column of ids (integers or strings) to embed")
    return schema


def _has_pairs(column: Any) -> bool:
    """Whether ids come as "15,102", which by itself could be a number."""
    return column.type in cells.TEXTS and bool(cells.share(column, "[0-9]+,[0-9]*[1-9][0-9]*"))


def _role(name: str, kind: Kind, is_criteo: bool) -> str:
    if columns.is_index(name) or kind in (Kind.DATE, Kind.VECTOR, Kind.OTHER):
        return "ignored"
    if is_criteo:
        return "dense" if name[0] == "I" else "ids"
    # Pandas saves ids as floats, if any is missing.
    return "dense" if kind == Kind.FRACTION and not _ID_NAME.search(name) else "ids"


def _label(log: TableFile, sample: _Sample, criteo: list[str] | None) -> int:
    if criteo and _CRITEO_LABEL in criteo:
        return criteo.index(_CRITEO_LABEL)
    for name in LABEL_NAMES:
        if (place := position(name, sample.names)) is not None:
            return place
    if criteo and criteo[0]:
        raise BadValueError(f"{log.path} is Criteo's test form, which has no label to train on")
    if sample.names[0] == "0" and sample.is_label(0):
        return 0
    likely = [name for i, name in enumerate(sample.names) if sample.is_label(i)]
    raise BadValueError(
        f"which column of {log.path} is the label? Name it with --label; "
        f"those with only 0 and 1 are: {', '.join(likely) or 'none'}"
    )


def locate(schema: Schema, log: TableFile, with_label: bool) -> tuple[dict[str, int], int]:
    """The place in a log of each column that a model needs, and the width to read it at."""
    names: Any = log.labels
    if schema.header or schema.is_criteo:  # else the model may have been trained on such a file
        _check_not_sparse(log)
    log.tell()
    features = [*schema.dense, *schema.ids]
    if schema.is_criteo:
        former = dict(zip(schema.header, schema.columns, strict=False))
        if not (names := _criteo_names(log, _Sample(log), former)):
            raise BadValueError(
                f"{log.path} does not have Criteo's layout, which the model takes: a label or "
                "none, 13 numbers, and 26 ids"
            )
    elif not log.names or (schema.columns[0] == "0" and names[0] != "0"):
        names = _by_position(schema, log, with_label)
    places = {name: position(name, names) for name in [schema.label] * with_label + features}
    if lacking := [name for name, place in places.items() if place is None]:
        raise BadValueError(
            f"{log.path} lacks the columns {', '.join(lacking)}; it has {', '.join(names[:40])}"
        )
    return {name: place or 0 for name, place in places.items()}, max(len(names), log.width)


def _by_position(schema: Schema, log: TableFile, with_label: bool) -> list[str]:
    """Without names, a file has the first one's columns, perhaps less those that it can spare."""
    unlabelled = [name for name in schema.columns if name != schema.label]
    features = [name for name in unlabelled if name in (*schema.dense, *schema.ids)]
    if log.width == len(schema.columns) or (with_label and log.width < len(schema.columns)):
        return schema.columns
    for names in (unlabelled, features):
        if log.width == len(names):
            return names
    raise BadValueError(
        f"{log.path} has {log.width} columns, and the model takes these "
        f"{len(schema.columns)}, with or without the label: {', '.join(schema.columns)}"
    )
