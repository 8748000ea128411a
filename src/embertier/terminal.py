"""Users' text on a terminal or in a log stays text: its control codes are shown, not obeyed."""

import logging
import re

# C0 and C1 but for tab and newline, Unicode's line breaks, and what reorders the text around it.
_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069"


def _escaped(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()


def printable(message: str) -> str:
    """A message keeps its tabs and newlines."""
    return re.sub(f"[{_CONTROLS}]", _escaped, message)


def one_field(value: str) -> str:
    """An id or a cell must not begin another column or line, either."""
    return re.sub(f"[\t\n{_CONTROLS}]", _escaped, value)


class LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
