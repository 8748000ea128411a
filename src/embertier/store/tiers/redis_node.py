"""One Redis server. Only a thread of its own connects, since a name's lookup has no timeout."""

import logging
import os
import re
import ssl
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from embertier.errors import BadTypeError, BadValueError, missing_extra

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError as error:
    raise missing_extra("the Redis tier", "redis", error) from None

__all__ = ["redis"]
Address = tuple[str, int]
Command = Sequence[Any]

_TIMEOUT_SECONDS, _FULL_SECONDS = 0.2, 5.0
_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss"}
_PROBE = "embertier:1:probe"  # a key that is never written
_EXPECTED = "remote must be a URL such as redis://host:6379"
_GRANT = "grant ~embertier:* +hmget +hset +expire +multi +exec +cluster|slots"

_log = logging.getLogger("embertier")


class _NamedConnection(redis.SSLConnection):
    """TLS that asks for another name than the host's. The certificate may have either."""

    def __init__(self, ssl_server_name: str, **options: Any) -> None:
        super().__init__(**options)
        self._server_name = ssl_server_name

    def _connect(self) -> Any:
        try:
            return super()._connect()  # type: ignore[no-untyped-call]
        except ssl.SSLCertVerificationError:
            self._server_name = self.host
            return super()._connect()  # type: ignore[no-untyped-call]

    def _wrap_socket_with_ssl(self, sock: Any) -> Any:
        host, self.host = self.host, self._server_name
        try:
            return super()._wrap_socket_with_ssl(sock)  # type: ignore[no-untyped-call]
        finally:
            self.host = host


def _connection(address: Address, options: Mapping[str, Any]) -> Any:
    """One that is not connected yet."""
    settings = {**options, "host": address[0], "port": address[1]}
    return settings.pop("connection_class", redis.Connection)(**settings)


def read_url(url: object) -> tuple[list[Address], dict[str, Any]]:
    """The hosts of a URL, and the options of their connections."""
    if not isinstance(url, str):
        raise BadTypeError(f"{_EXPECTED}, not a {type(url).__name__}")
    try:
        parts = urlsplit(url)
        user, at, hosts = parts.netloc.rpartition("@")
        if "@" in parts.path + parts.query + parts.fragment:  # a password would pass for a host
            raise ValueError
        addresses = []
        for host in hosts.split(","):
            single = parts._replace(scheme=_SCHEMES[parts.scheme], netloc=user + at + host)
            given = redis.connection.parse_url(single.geturl())  # type: ignore[no-untyped-call]
            addresses.append((given.pop("host"), int(given.pop("port", 6379))))
        options = _options(given)
        _connection(addresses[0], options)  # which only checks them
    except (KeyError, ValueError, TypeError, redis.RedisError):
        raise BadValueError(
            f"{_EXPECTED} or rediss://user:password@host:6379, with only options that redis-py "
            "has, and any odd character of a password as %XX"
        ) from None
    return addresses, options


def _options(given: dict[str, Any]) -> dict[str, Any]:
    timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
    # The second protocol needs no HELLO, which proxies lack.
    options = {**timeouts, "protocol": 2, **given, "retry": Retry(NoBackoff(), 0)}
    for name in ("max_connections", "decode_responses", "health_check_interval"):
        options.pop(name, None)
    if "ssl_ca_certs" in options and Path(options["ssl_ca_certs"]).is_dir():
        options["ssl_ca_path"] = options.pop("ssl_ca_certs")
    if "ssl_server_name" in options and "connection_class" in options:
        options["connection_class"] = _NamedConnection
    return options


def send(connection: Any, commands: Sequence[Command]) -> None:
    connection.send_packed_command(connection.pack_commands(commands), check_health=False)


def receive(connection: Any) -> Any:
    """A reply, or the error that refuses one command. It raises if the server is of no use."""
    try:
        return connection.read_response()
    except redis.ResponseError as error:
        if isinstance(error, redis.exceptions.ClusterDownError) and "not served" not in str(error):
            raise  # it is about more than one slot
        return error


def is_refusal(reply: object) -> bool:
    """Whether it is an error that holds for any key, as those about a cluster's slots do not."""
    errors = redis.exceptions
    elsewhere = errors.AskError, errors.ClusterDownError, errors.TryAgainError
    return isinstance(reply, Exception) and not isinstance(reply, elsewhere)


class Node:
    """Threads share it with no lock: each step is one operation on a list or an attribute."""

    def __init__(self, address: Address, options: Mapping[str, Any]) -> None:
        self.address, self._options = address, options
        self.is_up = self.has_transactions = False
        self.failures, self.write_at = 0, 0.0
        self._idle: list[Any] = []
        self._dialing, self._dialed_at = threading.Thread(), 0.0
        self.has_failed = self._is_known_full = False

    def connect(self) -> Any:
        """A connection on which rows can be read. This may wait without end."""
        connection = _connection(self.address, self._options)
        probes = [("HMGET", _PROBE, 0), ("EXPIRE", _PROBE, 1), ("MULTI",), ("EXEC",)]
        send(connection, probes)
        read, expiry, *transaction = (receive(connection) for _ in probes)
        if is_refusal(read):
            raise read
        self.has_transactions = not any(map(is_refusal, transaction))
        if is_refusal(expiry) and not self.has_transactions:  # what it wrote would stay for ever
            self.stop_writing(expiry, float("inf"))
        return connection

    def take_idle(self) -> Any:
        with suppress(IndexError):
            while True:
                connection = self._idle.pop()
                # A forked child must not use its parent's, and a server closes idle ones.
                with suppress(redis.RedisError, OSError):
                    if connection.pid == os.getpid() and not connection.can_read():
                        return connection
                connection.disconnect()
        return None

    def take(self, deadline: float) -> Any:
        """A connection, or None if it is down or has none by then."""
        while self.is_up:
            if connection := self.take_idle():
                return connection
            if not self._dialing.is_alive():
                thread = threading.Thread(target=self._dial, name="embertier-redis", daemon=True)
                thread.start()
                self._dialing, self._dialed_at = thread, time.monotonic()
            due = min(deadline, self._dialed_at + self._options["socket_connect_timeout"])
            if time.monotonic() >= due:
                break
            self._dialing.join(due - time.monotonic())
        return None

    def _dial(self) -> None:
        try:
            self.give_back(self.connect())
        except Exception as error:
            self.fail(error)

    def give_back(self, connection: Any) -> None:
        self._idle.append(connection)
        if not self.is_up:
            self.rest()

    def revive(self, connection: Any) -> None:
        if self.has_failed:
            _log.warning("Redis at %s:%d is in use again", *self.address)
        self.is_up, self.has_failed = True, False
        self.give_back(connection)

    def rest(self) -> None:
        self.is_up = False
        with suppress(IndexError):
            while True:
                self._idle.pop().disconnect()

    def fail(self, error: Exception) -> None:
        self.rest()
        self.failures += 1
        if not self.has_failed:
            text = "Redis at %s:%d failed, so its rows come from disk: %s"
            _log.warning(text, *self.address, self._cause(error))
        self.has_failed = True

    def stop_writing(self, error: Exception, seconds: float = _FULL_SECONDS) -> None:
        self.write_at = time.monotonic() + seconds
        if not self._is_known_full:
            _log.warning("Redis at %s:%d takes no rows: %s", *self.address, self._cause(error))
        self._is_known_full = True

    def _cause(self, error: Exception) -> str:
        # A server that does not know a command, such as AUTH, repeats its arguments.
        text = re.split(",? with args", str(error))[0]
        for name in ("password", "ssl_password"):
            text = text.replace(self._options[name], "...") if name in self._options else text
        is_denied = isinstance(error, redis.exceptions.NoPermissionError)
        return text[:200] + f"; {_GRANT}" * is_denied
