"""Which columns of a table-like file hold the key, and which the values."""

import re
import statistics
from collections.abc import Sequence
from enum import Enum, auto

from embertier.errors import BadValueError
from embertier.formats.batches import Reading

NO_KEY = "none"  # as --key-column, it asks for the row numbers
UNNAMED = "column"  # with their positions, it names the columns of a file with no header
_KEY_NAME = re.compile(r"(.*[ _.-])?(key|id)s?|(item|user|movie|doc)ids?|words?|tokens?")
_PANDAS_INDEX = re.compile(r"|unnamed: 0|index|__index_level_0__")


class Kind(Enum):
    WHOLE = auto()  # integers, which may be keys or values
    NUMBER = auto()
    LIST = auto()
    TEXT = auto()
    OTHER = auto()


def _plain(name: str) -> str:
    return name.strip().casefold()


def stem(name: str) -> str:
    return _plain(name).rstrip("0123456789")


def names_a_key(name: str, reading: Reading) -> bool:
    name = _plain(name)
    given = reading.key_column is not None and name == _plain(reading.key_column)
    return given or bool(_KEY_NAME.fullmatch(name) or _PANDAS_INDEX.fullmatch(name))


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")


def position(wanted: str, names: Sequence[str]) -> int | None:
    """Where a name is, preferring its exact spelling."""
    for candidates, name in ((names, wanted), (list(map(_plain, names)), _plain(wanted))):
        if name in candidates:
            return candidates.index(name)
    return None


def _given_key(wanted: str, names: Sequence[str]) -> int | None:
    if (place := position(wanted, names)) is not None or _plain(wanted) == NO_KEY:
        return place
    number = re.fullmatch(f"(?:{UNNAMED})?(-?[0-9]{{1,9}})", _plain(wanted))
    if not number or not -len(names) <= int(number[1]) < len(names):
        raise BadValueError(
            f"it has no column {wanted!r}; --key-column takes a name ({listed(names)}) "
            f"or a position from 0 to {len(names) - 1}"
        )
    return int(number[1]) % len(names)


def _odd_one(names: Sequence[str], kinds: Sequence[Kind], among: list[int]) -> int | None:
    """The only column of whole numbers, if it is at an edge and not named like its neighbours."""
    whole = [i for i in among if kinds[i] == Kind.WHOLE]
    if len(whole) != 1 or len(among) < 2 or whole[0] not in (among[0], among[-1]):
        return None
    usual = stem(names[whole[0]])
    alike = usual != UNNAMED and [stem(names[i]) for i in among].count(usual) > 1
    return None if alike else whole[0]


def _likely_key(names: Sequence[str], kinds: Sequence[Kind], indexed: Sequence[str]) -> int | None:
    if (place := position("key", names)) is not None and kinds[place] != Kind.LIST:
        return place
    scalars = [i for i, kind in enumerate(kinds) if kind in (Kind.WHOLE, Kind.NUMBER, Kind.TEXT)]
    index = [i for i in scalars if _PANDAS_INDEX.fullmatch(_plain(names[i]))]
    others = [i for i in scalars if i not in index]
    odd = _odd_one(names, kinds, [i for i in others if kinds[i] != Kind.TEXT])
    texts = [i for i in others if kinds[i] == Kind.TEXT]
    for candidates in (
        [i for i in others if names[i] in indexed],
        [i for i in others if _KEY_NAME.fullmatch(_plain(names[i]))],
        [i for i in others if texts and (i in texts or i == odd == 0)],
        [i for i in others if kinds[i] == Kind.WHOLE and Kind.LIST in kinds],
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
    family = [i for i in values if stem(names[i]) == usual != _plain(names[i])]
    strays = sorted(set(values) - set(family))
    if len(family) <= len(strays):
        return values
    if any(kinds[i] != Kind.WHOLE for i in strays):
        odd = listed([names[i] for i in strays])
        reading.notes.append(f"The rows include {odd}, though the other values are numbered.")
        return values
    return sorted(family, key=lambda i: int(_plain(names[i]).removeprefix(usual)))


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
    values = [i for i in rest if kinds[i] == Kind.LIST]
    if reading.tensor is not None:
        if (place := position(reading.tensor, names)) not in values:
            raise BadValueError(f"it has no column of lists named {reading.tensor!r}")
        values = [i for i in values if i == place]
    if len(values) > 1:
        raise BadValueError(
            f"the columns {listed([names[i] for i in values])} all hold lists; "
            "name one with --tensor"
        )
    numbers = (i for i in rest if kinds[i] in (Kind.WHOLE, Kind.NUMBER))
    values = values or [i for i in numbers if not names_a_key(names[i], reading)]
    if not values:
        raise BadValueError(f"it has no column of values; its columns are {listed(names)}")
    values = _in_order(names, kinds, values, reading)
    if key is not None:
        reading.take_keys_from("column", names[key])
    reading.ignored = [names[i] for i in sorted(set(rest) - set(values)) if names[i].strip()]
    return key, values
