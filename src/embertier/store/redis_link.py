"""A connection to Redis, single or cluster, that gives up quickly and comes back by itself."""

import logging
import re
import threading
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from embertier.errors import BadTypeError, BadValueError, missing_extra

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError as error:
    raise missing_extra("the Redis tier", "redis", error) from None

_TIMEOUT_SECONDS, _RETRY_SECONDS = 0.2, 1.0
_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss"}

_log = logging.getLogger("embertier")


def _urls(url: object) -> tuple[list[str], str]:
    """One for each of the hosts in a URL, and those alone, which hold no secret."""
    if not isinstance(url, str):
        raise BadTypeError(
            f"remote must be a URL such as redis://host:6379, not a {type(url).__name__}"
        )
    try:
        parts = urlsplit(url)
        user, at, hosts = parts.netloc.rpartition("@")
        scheme = _SCHEMES[parts.scheme]
        if "@" in parts.path + parts.query + parts.fragment:  # a password would pass for a host
            raise ValueError
        urls = [
            parts._replace(scheme=scheme, netloc=user + at + own).geturl()
            for own in hosts.split(",")
        ]
        for own in urls:
            if not urlsplit(own).hostname:
                raise ValueError
            redis.ConnectionPool.from_url(own).make_connection()  # which only checks it
    except (KeyError, ValueError, TypeError, redis.RedisError):
        raise BadValueError(
            "remote must be a URL such as redis://host:6379 or rediss://user:password@host:6379, "
            "with only options that redis-py has, and any odd character of a password as %XX"
        ) from None
    return urls, hosts


class Link:
    def __init__(self, url: object) -> None:
        self._urls, self._where = _urls(url)
        self.failures = 0
        self._client: Any = None
        self._retry_at, self._is_down, self._closed = 0.0, False, False
        self._thread = threading.Thread()
        self._connect()

    @property
    def is_up(self) -> bool:
        """If it is not, this starts a try to reconnect, which nobody waits for."""
        if not self._client and time.monotonic() > self._retry_at and not self._thread.is_alive():
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            thread = threading.Thread(target=self._connect, name="embertier-redis", daemon=True)
            thread.start()
            self._thread = thread
        return bool(self._client)

    def run(self, commands: Sequence[Sequence[Any]]) -> list[Any]:
        """The replies, with an exception for each that was refused; or none if Redis fails."""
        if not (client := self._client):
            return []
        try:
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            replies: list[Any] = pipeline.execute(raise_on_error=False)
        except Exception as error:  # a cluster's client raises many kinds
            self._fail(error)
            return []
        lost = redis.ConnectionError, redis.TimeoutError, redis.exceptions.ClusterDownError
        if failed := [reply for reply in replies if isinstance(reply, lost)]:
            self._fail(failed[0])
        return replies

    def close(self) -> None:
        client, self._client, self._closed = self._client, None, True
        if client:
            client.close()

    def _connect(self) -> None:
        options: dict[str, Any] = {
            "socket_timeout": _TIMEOUT_SECONDS,
            "retry": Retry(NoBackoff(), 0),
        }
        options["socket_connect_timeout"] = _TIMEOUT_SECONDS
        for url in self._urls:
            try:
                client: Any = redis.Redis.from_url(url, **options)
                if client.info("cluster").get("cluster_enabled"):
                    client.close()
                    client = redis.RedisCluster.from_url(
                        url, require_full_coverage=False, **options
                    )
            except Exception as error:
                self._fail(error)
                continue
            if self._is_down:
                _log.warning("Redis at %s is in use again", self._where)
            self._client, self._is_down = None if self._closed else client, False
            return

    def _fail(self, error: Exception) -> None:
        self._client, self._retry_at = None, time.monotonic() + _RETRY_SECONDS
        self.failures += 1
        if not self._is_down:
            cause = re.sub(r"\S*://\S*", "...", str(error))[:200]
            _log.warning("Redis at %s failed, so rows come from disk: %s", self._where, cause)
        self._is_down = True
