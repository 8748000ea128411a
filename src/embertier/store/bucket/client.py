"""The objects under a URL, in S3, Google Cloud Storage or Azure.

What the libraries say of a failure may quote a key, a token or a signed address. So no error of
theirs leaves this file, and ours are made from the status and the provider's code alone.
"""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from embertier.errors import BadValueError, StorageError, missing_extra
from embertier.store.system.locations import joined_url, split_url
from embertier.store.system.workers import in_thread

try:
    import botocore.exceptions
    import botocore.session
    import obstore.exceptions as failures
    import obstore.store
except ImportError as error:
    raise missing_extra("object storage", "s3", error) from None

T = TypeVar("T")
Mark = dict[str, Any]  # tells one write of an object from another
SILENCE_SECONDS = 20.0  # then a request is tried again
RETRIES = 8
_SLOW_UPLOADS = 15  # times as long, once the time has not sufficed to send a piece
_CREDENTIALS = {
    "s3": "the AWS_ variables, or ~/.aws",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and its key",
}


class Absent(StorageError):
    pass


class Unchanged(Exception):
    pass


class Overtaken(Exception):
    """Someone else has written the object since it was read."""


class _Slow(StorageError):
    pass


def _mark_in(facts: Mark) -> Mark:
    return {name: facts[name] for name in ("e_tag", "version") if facts[name]}


def _aws_settings() -> dict[str, Any]:
    """AWS's own library finds them, since obstore reads neither profiles nor their files."""
    session = botocore.session.get_session()
    found, variables = session.get_credentials(), os.environ

    def credentials() -> dict[str, Any]:
        key, until = found.get_frozen_credentials(), datetime.now(UTC) + timedelta(minutes=9)
        names = "access_key_id", "secret_access_key", "token"  # which often end with a newline
        secrets = {name: text and text.strip() for name, text in zip(names, key[:3], strict=True)}
        return secrets | {"expires_at": until}

    settings: dict[str, Any] = (
        {"credential_provider": credentials} if found else {"skip_signature": True}
    )
    if region := variables.get("AWS_REGION") or session.get_config_variable("region"):
        settings["region"] = region
    if not any(name.startswith("AWS_ENDPOINT") for name in variables):
        settings["endpoint"] = session.get_scoped_config().get("endpoint_url")
    if bundle := session.get_config_variable("ca_bundle"):
        settings["client_options"] = {"root_certificate": Path(bundle).expanduser().read_bytes()}
    return {name: value for name, value in settings.items() if value}


class Bucket:
    """Any thread may call it."""

    def __init__(self, url: str) -> None:
        self._scheme, self._name, self._prefix = split_url(url)
        self.url = joined_url(self._scheme, self._name, self._prefix)
        try:
            self._settings = _aws_settings() if self._scheme == "s3" else {}
            self._store = self._uploads = self._connect(SILENCE_SECONDS)
        except (botocore.exceptions.BotoCoreError, failures.BaseError, ValueError) as error:
            raise BadValueError(
                f"the settings for {self.url} cannot be used ({type(error).__name__}); see "
                f"{_CREDENTIALS[self._scheme]}"
            ) from None

    def _connect(self, seconds: float) -> Any:
        kinds: dict[str, Any] = {"s3": obstore.store.S3Store, "gs": obstore.store.GCSStore}
        settings, silence = dict(self._settings), timedelta(seconds=seconds)
        # Only an endpoint that the user has named can be plain HTTP.
        options = {"allow_http": True, "read_timeout": silence, "timeout": 30 * silence}
        options |= settings.pop("client_options", {})
        retries = {"max_retries": RETRIES, "retry_timeout": 2.5 * silence}
        retries["backoff"] = {"max_backoff": timedelta(seconds=3)}
        settings |= {"client_options": options, "retry_config": retries}
        kind = kinds.get(self._scheme, obstore.store.AzureStore)
        return kind(self._name, prefix=self._prefix or None, **settings)

    def _call(self, doing: str, call: Callable[[], T]) -> T:
        try:
            is_main = threading.current_thread() is threading.main_thread()
            return in_thread(call).result() if is_main else call()  # so that Ctrl-C is heard
        except failures.NotModifiedError:
            raise Unchanged from None
        except (failures.PreconditionError, failures.AlreadyExistsError):
            raise Overtaken from None
        except (failures.BaseError, botocore.exceptions.BotoCoreError, OSError) as error:
            failure = self._explained(doing, error)
        raise failure  # outside the handler, so that it has no context

    def _explained(self, doing: str, error: Exception) -> Exception:
        text = str(error)
        status = re.search(r"status code: (\d{3})", text)
        code = re.search(r"<Code>([A-Za-z0-9]{3,60})</Code>", text)
        said = " ".join(found[1] for found in (status, code) if found)
        start = f"cannot {doing} {self.url}"
        if code and code[1] in ("NoSuchBucket", "ContainerNotFound"):
            return BadValueError(f"{start}: there is no bucket {self._name!r}; make it first")
        if isinstance(error, FileNotFoundError | failures.NotFoundError):
            return Absent(f"{start}: it answers 404")
        if status and status[1] in ("401", "403"):
            lacking = "no credentials were found; " * ("skip_signature" in self._settings)
            return StorageError(
                f"{start}: it answers {said}; {lacking}see {_CREDENTIALS[self._scheme]}"
            )
        if "redirect" in text.lower():
            return StorageError(f"{start}: the bucket is in another region; set AWS_REGION")
        if said:
            return StorageError(f"{start}: it answers {said}")
        if re.search("timed ?out", text, re.IGNORECASE):
            return _Slow(f"{start}: it does not answer in time")
        hint = "; see AWS_ENDPOINT_URL" * (self._scheme == "s3")
        return StorageError(f"{start}: no connection is made, or it breaks off{hint}")

    def get(self, key: str, unless: Mark | None = None) -> tuple[memoryview, Mark]:
        """Raises Absent, or Unchanged if it still has that mark."""

        def call() -> tuple[memoryview, Mark]:
            options = {"if_none_match": unless["e_tag"]} if unless else {}
            result = self._store.get(key, options=options)
            mark = _mark_in(result.meta)  # which is gone once the content has been read
            return memoryview(result.bytes()), mark

        return self._call("read", call)

    def has(self, key: str) -> bool:
        try:
            return bool(self._call("read", lambda: self._store.head(key)))
        except Absent:
            return False

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all the objects in a folder, by key."""

        def call() -> dict[str, int]:
            batches = self._store.list(folder, chunk_size=1000)
            return {entry["path"]: entry["size"] for batch in batches for entry in batch}

        return self._call("list", call)

    def put(self, key: str, content: bytes | memoryview, mode: object = "overwrite") -> Mark:
        store = self._uploads
        try:
            done = self._call(
                "write", lambda: store.put(key, content, mode=mode, use_multipart=False)
            )
        except _Slow:
            if store is not self._store:
                raise
            self._uploads = self._connect(_SLOW_UPLOADS * SILENCE_SECONDS)
            return self.put(key, content, mode)
        return _mark_in(done)

    def swap(self, key: str, content: bytes, mark: Mark | None) -> Mark:
        """Raises Overtaken unless the object still has that mark, or with None is absent."""
        try:
            return self.put(key, content, mark or "create")
        except (Overtaken, Absent):
            with suppress(Absent):
                found, mark = self.get(key)
                if found == content:  # this very write was made, and its answer was lost
                    return mark
            raise Overtaken from None

    def remove(self, keys: list[str]) -> None:
        try:
            self._call("remove from", lambda: self._store.delete(keys))
        except Absent:  # some providers say so, and stop there
            for key in keys if keys[1:] else ():
                self.remove([key])
