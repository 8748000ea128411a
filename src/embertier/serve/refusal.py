"""Why a request is not answered: for its client, and for the log."""

import logging

from embertier.errors import BadTypeError, BadValueError, Error, NotFoundError

_MESSAGE_BYTES = 2000  # gRPC sends it in a header of 8 KiB, with up to three bytes for each

_log = logging.getLogger("embertier")


class Refusal(Error):
    """A request that is not answered, with its HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class TooLarge(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(message, 413)


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        message, status = str(error), error.status
    elif isinstance(error, BadValueError | BadTypeError | NotFoundError):
        message, status = str(error), 400
    else:
        trace = None if isinstance(error, Error) else error
        _log.error("a request failed: %s", error, exc_info=trace)
        message, status = "the server failed; its log says why", 500
    # Its frames hold the request's data, in a cycle that only the collector would free.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    cut = message[:_MESSAGE_BYTES].encode(errors="replace")[:_MESSAGE_BYTES]
    return Refusal(cut.decode(errors="ignore"), status)
