"""Columns by their names, and which of them hold a vector's key and its values."""

import re
import statistics
from collections.abc import Sequence
from functools import lru_cache

from embertier.errors import BadValueError
from embertier.formats.batches import Reading
from embertier.formats.cells import Kind

NO_KEY = "none"  # as --key-column, it asks for the row numbers
UNNAMED = "column"  # with their positions, it names the columns of a file with no header
_KEY_NAME = re.compile(r"(.*[ _.-])?(key|id)s?|(item|user|movie|doc)ids?|words?|tokens?")
_THINGS = ("item", "movie", "product", "article", "book", "track", "song", "video", "game")
_PEOPLE = ("user", "customer", "visitor", "reviewer", "member", "session")
USUAL = {
    "user": (*(f"{name}id" for name in _PEOPLE), *_PEOPLE, "uid", "householdid", "household"),
    "item": (*(f"{name}id" for name in _THINGS), *_THINGS, "iid", "asin", "sku", "isbn"),
    "time": (
        *("timestamp", "time", "datetime", "date", "ts", "eventtime", "eventtimestamp"),
        *("eventdate", "createdat", "unixtime", "unixreviewtime", "tdat"),
    ),
}
_USUAL_IDS = {f"{name}id" for name in (*_THINGS, *_PEOPLE)}
NUMERIC = Kind.WHOLE, Kind.FRACTION


def untyped(name: str) -> tuple[str, str]:
    """A name and the type that RecBole writes after it, as in "price:float", or else ""."""
    bare, _, kind = name.strip().rpartition(":")
    is_typed = bare and kind in ("token", "token_seq", "float", "float_seq")
    return (bare, kind) if is_typed else (name.strip(), "")


@lru_cache(1 << 14)
def _folded(name: str) -> str:
    return untyped(name)[0].casefold()


def plain(name: str) -> str:
    """Letter case, spaces, punctuation and a type make no difference."""
    return re.sub(r"[\W_]", "", _folded(name)) or name


def stem(name: str) -> str:
    return _folded(name).rstrip("0123456789")


def is_index(name: str) -> bool:
    """As pandas calls an index that has no name."""
    return bool(re.fullmatch(r"|unnamed: [0-9.]+|__index_level_[0-9]+__", _folded(name)))


def names_a_key(name: str, given: str | None = None) -> bool:
    name = _folded(name)
    is_usual = bool(_KEY_NAME.fullmatch(name)) or name in (*_USUAL_IDS, "index") or is_index(name)
    return is_usual or (given is not None and name == _folded(given))


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")


def position(wanted: str, *namings: Sequence[str]) -> int | None:
    """Where a name is. Its spelling counts only where that tells two columns apart."""
    for fold in (str, _folded, plain):
        for names in namings:
            if fold(wanted) in (folded := list(map(fold, names))):
                return folded.index(fold(wanted))
    return None


def named(names: Sequence[str], given: str | None, usual: Sequence[str]) -> int | None:
    """The column that a flag gives by name or by position, or else the first of the usual ones."""
    if given and given not in names and re.fullmatch("[0-9]{1,9}", given):
        return int(given) if int(given) < len(names) else None
    places = (position(name, names) for name in ([given] if given else usual))
    return next((place for place in places if place is not None), None)


def _given_key(wanted: str, names: Sequence[str]) -> int | None:
    if (place := position(wanted, names)) is not None or _folded(wanted) == NO_KEY:
        return place
    number = re.fullmatch(f"(?:{UNNAMED})?(-?[0-9]{{1,9}})", _folded(wanted))
    if not number or not -len(names) <= int(number[1]) < len(names):
        raise BadValueError(
            f"it has no column {wanted!r}; --key-column takes a name ({listed(names)}) "
            f"or a position from 0 to {len(names) - 1}"
        )
    return int(number[1]) % len(names)


def _odd_one(names: Sequence[str], kinds: Sequence[Kind], among: list[int]) -> int | None:
    """The only column of whole numbers, unless it is named or placed like the others."""
    whole = [i for i in among if kinds[i] == Kind.WHOLE]
    if len(whole) != 1 or len(among) < 2:
        return None
    if (usual := stem(names[whole[0]])) == UNNAMED:
        return whole[0] if whole[0] in (among[0], among[-1]) else None
    return None if [stem(names[i]) for i in among].count(usual) > 1 else whole[0]


def _likely_key(names: Sequence[str], kinds: Sequence[Kind], indexed: Sequence[str]) -> int | None:
    if (place := position("key", names)) is not None and kinds[place] != Kind.VECTOR:
        return place
    scalars = [i for i, kind in enumerate(kinds) if kind in (*NUMERIC, Kind.TEXT)]
    index = [i for i in scalars if is_index(names[i]) or _folded(names[i]) == "index"]
    others = [i for i in scalars if i not in index]
    odd = _odd_one(names, kinds, [i for i in others if kinds[i] != Kind.TEXT])
    texts = [i for i in others if kinds[i] == Kind.TEXT]
    # Beside a column of text, whole numbers may be the key if they come first, or have a name
    # and would otherwise be taken for a value.
    numbered = any(name[-1:].isdigit() for name in names)
    rival = odd if odd == 0 or not (numbered or Kind.VECTOR in kinds) else None
    for candidates in (
        [i for i in others if names[i] in indexed],
        [i for i in others if _KEY_NAME.fullmatch(_folded(names[i]))],
        [i for i in others if _folded(names[i]) in _USUAL_IDS],
        [i for i in others if texts and (i in texts or i == rival)],
        [i for i in others if kinds[i] == Kind.WHOLE and Kind.VECTOR in kinds],
    ):
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            raise BadValueError(
                f"any of the columns {listed([names[i] for i in candidates])} could be the key; "
                "name one with --key-column"
            )
    if odd is not None:
        raise BadValueError(
            f"only the column {names[odd]!r} holds whole numbers, so it may be the key or a value; "
            f"pass --key-column {odd} or --key-column {NO_KEY}"
        )
    return index[0] if index else None


def _in_order(
    names: Sequence[str], kinds: Sequence[Kind], values: list[int], reading: Reading
) -> list[int]:
    """Where most names are numbered alike, as v0, v1..., the other whole numbers are no values."""
    usual = statistics.mode(stem(names[i]) for i in values)
    family = [i for i in values if stem(names[i]) == usual != _folded(names[i])]
    strays = sorted(set(values) - set(family))
    if len(family) <= len(strays):
        if (whole := _odd_one(names, kinds, values)) is not None:
            reading.notes.append(f"The rows include {names[whole]!r}, which has whole numbers.")
        return values
    if any(kinds[i] != Kind.WHOLE for i in strays):
        odd = listed([names[i] for i in strays])
        reading.notes.append(f"The rows include {odd}, though the other values are numbered.")
        return values
    return sorted(family, key=lambda i: int(_folded(names[i]).removeprefix(usual)))


def choose(
    names: Sequence[str], kinds: Sequence[Kind], reading: Reading, indexed: Sequence[str] = ()
) -> tuple[int | None, list[int]]:
    """The key's column, if any, and those of the values: one of lists, or all of numbers.

    `indexed` names the columns that the file says are its index.
    """
    if reading.key_column is None:
        key = _likely_key(names, kinds, indexed)
    else:
        key = _given_key(reading.key_column, names)
    rest = [i for i in range(len(names)) if i != key]
    values = [i for i in rest if kinds[i] == Kind.VECTOR]
    if reading.tensor is not None:
        if (place := position(reading.tensor, names)) not in values:
            raise BadValueError(f"it has no column of lists named {reading.tensor!r}")
        values = [i for i in values if i == place]
    if len(values) > 1:
        raise BadValueError(
            f"the columns {listed([names[i] for i in values])} all hold lists; "
            "name one with --tensor"
        )
    numbers = (i for i in rest if kinds[i] in NUMERIC)
    values = values or [i for i in numbers if not names_a_key(names[i], reading.key_column)]
    if not values:
        raise BadValueError(f"it has no column of values; its columns are {listed(names)}")
    values = _in_order(names, kinds, values, reading)
    if key is not None:
        reading.take_keys_from("column", names[key])
    reading.ignored = [names[i] for i in sorted(set(rest) - set(values)) if names[i].strip()]
    return key, values
