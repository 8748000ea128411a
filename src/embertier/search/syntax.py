"""The filter language: from text to a tree that knows nothing of columns' types or values."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from embertier.errors import BadValueError

MAX_LENGTH, MAX_DEPTH = 65_536, 64
A_TIME = "a time such as '2024-05-31' or '2024-05-31 18:30'"
# No repeat gives back what it has taken, so a token costs no more than its length.
_NUMBER = r"[-+]?\s*+(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?+(?![\w.])"
_STRING, _QUOTED = r"'(?:[^']|'')*+'", r'"(?:[^"]|"")*+"'
_TOKEN = re.compile(
    rf"""\s*+(?:(?P<number>{_NUMBER})|(?P<string>{_STRING})|(?P<quoted>{_QUOTED})
    |(?P<parameter>:\w+)|(?P<word>[^\W\d]\w*)|(?P<sign><=|>=|<>|!=|==|[=<>(),])|(?P<end>\Z)
    |(?P<other>.))""",
    re.VERBOSE | re.DOTALL,
)
# Those that a parameter could stand for. What merely looks like one is matched and left.
_LITERAL = re.compile(
    rf"""(?i:IN|DATE|TIMESTAMP(?:TZ)?)\b\s*+(?:{_NUMBER}|{_STRING})|{_QUOTED}|[:a-zA-Z_]\w*+
    |(?P<number>{_NUMBER})|(?P<string>{_STRING})|[\w.]++""",
    re.VERBOSE,
)
_CONSTANTS = {"TRUE": True, "FALSE": False, "NULL": None}
_KEYWORDS = {"AND", "OR", "NOT", "IN", "BETWEEN", "IS", *_CONSTANTS}
_ORDERS = ("<", "<=", ">", ">=")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
COLUMN, PARAMETER, CONSTANT = range(3)


class Moment(int):
    """Nanoseconds since 1970. A time with no zone is in UTC."""

    @classmethod
    def of(cls, time: datetime, nanoseconds: int) -> "Moment":
        since = (time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH
        return cls(1000 * (since // timedelta(microseconds=1)) + nanoseconds)

    @classmethod
    def written(cls, text: str, as_date: bool = False) -> "Moment":
        if re.match(r"[0-9-]{10}[-+]", text):
            raise ValueError("Python would take the zone of a date for its time")
        time = datetime.fromisoformat(text)
        if as_date:
            return cls.of(datetime(time.year, time.month, time.day), 0)
        finer = re.search(r"[.,][0-9]{6}([0-9]{1,3})", text)
        return cls.of(time, int(finer[1].ljust(3, "0")) if finer else 0)


class Operand(NamedTuple):
    role: int
    value: Any  # a name, or the constant
    place: int


@dataclass
class Test:
    """`sign` is one of the four orders, "=", "IN", or "NULL" with no `others`."""

    subject: Operand
    sign: str
    others: list[Operand]


@dataclass
class Not:
    inner: "Node"


@dataclass
class Joined:
    every: bool  # AND, or else OR
    parts: list["Node"]


Node: TypeAlias = Test | Not | Joined


@dataclass
class Filter:
    root: Node
    columns: list[Operand]  # each where it is first named
    parameters: list[tuple[Operand, int]]  # likewise, with how often it is


def pointing(text: str, place: int, problem: str) -> str:
    """A message with the text around a place, and a mark under it."""
    start = max(place - 40, 0)
    shown = "".join(c if c.isprintable() else " " for c in text[start : place + 40])
    mark = " " * (place - start) + "^"
    return f"{problem}, at character {place + 1} of the filter:\n  {shown}\n  {mark}"


def _literal(kind: str, token: str) -> Any:
    if kind != "number":
        return token[1:-1].replace(2 * token[0], token[0])
    digits = "".join(token.split())  # as in SQL, an exponent makes it a float
    return float(digits) if "e" in digits.lower() else Decimal(digits)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._end, self._depth = text, 0, 0
        self.operands: list[Operand] = []
        self._advance()

    def _advance(self) -> None:
        match = _TOKEN.match(self._text, self._end)
        assert match
        self._kind = str(match.lastgroup)
        self._token = match[self._kind]
        self._place = match.start(self._kind)
        self._end = match.end()
        is_word = self._kind == "word" and self._token.isascii()
        self._symbol = self._token.upper() if is_word or self._kind == "sign" else ""

    def _take(self, *symbols: str) -> str:
        if (symbol := self._symbol) not in symbols:
            return ""
        self._advance()
        return symbol

    def _fail(self, problem: str) -> BadValueError:
        return BadValueError(pointing(self._text, self._place, problem))

    def _expected(self, what: str) -> BadValueError:
        if self._token in ("'", '"'):
            return self._fail("this quote is never closed")
        found = repr(self._token[:40]) if self._token else "the end"
        return self._fail(f"expected {what}, not {found}")

    def _need(self, symbol: str) -> None:
        if not self._take(symbol):
            raise self._expected(symbol if symbol.isalpha() else repr(symbol))

    def whole(self) -> Node:
        root = self._any()
        if self._kind != "end":
            raise self._expected("a comparison, AND, OR or the end")
        return root

    def _joined(self, word: str, part: Callable[[], Node]) -> Node:
        parts = [part()]
        while self._take(word):
            parts.append(part())
        return Joined(word == "AND", parts) if len(parts) > 1 else parts[0]

    def _any(self) -> Node:
        return self._joined("OR", lambda: self._joined("AND", self._factor))

    def _factor(self) -> Node:
        if self._symbol not in ("NOT", "("):
            return self._predicate()
        if (depth := self._depth) == MAX_DEPTH:
            raise self._fail(f"brackets and NOT may nest {MAX_DEPTH} deep, and no more")
        self._depth += 1
        if self._take("NOT", "(") == "NOT":
            node: Node = Not(self._factor())
        else:
            node = self._any()
            self._need(")")
        self._depth = depth
        return node

    def _predicate(self) -> Node:
        subject = self._operand()
        if sign := self._take(*_ORDERS, "=", "==", "!=", "<>"):
            test = Test(subject, sign if sign in _ORDERS else "=", [self._operand()])
            return Not(test) if sign in ("!=", "<>") else test
        node: Node
        if self._take("IS"):
            negated, node = self._take("NOT"), Test(subject, "NULL", [])
            if self._symbol in ("TRUE", "FALSE"):
                node = Joined(True, [Not(node), Test(subject, "=", [self._operand()])])
            else:
                self._need("NULL")
        elif (negated := self._take("NOT")) or self._symbol in ("IN", "BETWEEN"):
            node = self._in(subject) if self._take("IN") else self._between(subject)
        else:
            node = Test(subject, "=", [Operand(CONSTANT, True, subject.place)])
            if self._kind != "end" and self._symbol not in ("AND", "OR", ")"):
                raise self._expected("a comparison, IN, BETWEEN or IS NULL")
        return Not(node) if negated else node

    def _in(self, subject: Operand) -> Node:
        if self._kind == "parameter":
            return Test(subject, "IN", [self._operand()])
        self._need("(")
        others = [self._operand()]
        while self._take(","):
            others.append(self._operand())
        self._need(")")
        return Test(subject, "IN", others)

    def _between(self, subject: Operand) -> Node:
        if not self._take("BETWEEN"):
            raise self._expected("IN or BETWEEN")
        low = Test(subject, ">=", [self._operand()])
        self._need("AND")
        return Joined(True, [low, Test(subject, "<=", [self._operand()])])

    def _operand(self) -> Operand:
        kind, token, symbol, place = self._kind, self._token, self._symbol, self._place
        value: Any
        if kind in ("number", "string", "quoted"):
            role, value = COLUMN if kind == "quoted" else CONSTANT, _literal(kind, token)
        elif kind == "parameter":
            role, value = PARAMETER, token[1:]
        elif symbol in _CONSTANTS:
            role, value = CONSTANT, _CONSTANTS[symbol]
        elif kind == "word" and symbol not in _KEYWORDS:
            role, value = COLUMN, token
        else:
            raise self._expected("a column or a value")
        self._advance()
        if symbol in ("DATE", "TIMESTAMP", "TIMESTAMPTZ") and self._kind == "string":
            try:
                role, value = CONSTANT, Moment.written(self._token[1:-1], symbol == "DATE")
            except ValueError:
                raise self._expected(A_TIME) from None
            self._advance()
        self.operands.append(Operand(role, value, place))
        return self.operands[-1]


def _parse(text: str) -> Filter:
    parser = _Parser(text)
    root = parser.whole()
    firsts: dict[tuple[int, str], Operand] = {}
    named = (operand for operand in parser.operands if operand.role != CONSTANT)
    uses = Counter(firsts.setdefault(operand[:2], operand) for operand in named)
    columns = [operand for operand in uses if operand.role == COLUMN]
    return Filter(root, columns, [pair for pair in uses.items() if pair[0].role == PARAMETER])


# A tree is many times the size of its text, so fewer long ones are remembered.
_PARSERS = {most: lru_cache((1 << 18) // most)(_parse) for most in (1024, 8192, MAX_LENGTH)}


def parse(text: str) -> Filter:
    for most, parser in _PARSERS.items():
        if len(text) <= most:
            return parser(text)
    raise BadValueError(
        f"the filter has {len(text)} characters, and the most is {MAX_LENGTH}; give a long "
        "list as a parameter, as in `id IN :ids`"
    )


def shape_of(text: str) -> tuple[str, dict[str, Any]]:
    """A filter with parameters in the place of its numbers and strings, and their values."""
    values: dict[str, Any] = {}

    def replaced(match: re.Match[str]) -> str:
        if not match.lastgroup:
            return match[0]
        values[name := f"_{len(values) + 1}"] = _literal(match.lastgroup, match[0])
        return f" :{name} "

    is_safe = len(text) <= 1024 and ":_" not in text and text.isascii()
    return (_LITERAL.sub(replaced, text) if is_safe else text), values
