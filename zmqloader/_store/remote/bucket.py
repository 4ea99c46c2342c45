"""Makes requests to one bucket, and retries those that may succeed later."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import tenacity
from obstore.store import AzureStore, GCSStore, S3Store

from zmqloader._base.errors import StoreUnavailable
from zmqloader._store.byte_sources import FileChanged
from zmqloader._store.folders import LEFTOVER, PARTS_FOLDER
from zmqloader._store.remote.aws import AwsSettings
from zmqloader._store.remote.blocks import identity_of
from zmqloader._store.remote.failures import Failure, Kind, TryAgain, failure_of
from zmqloader._store.remote.settings import TIMEOUT_VARIABLE, patience
from zmqloader._store.remote.urls import Url

_Result = TypeVar("_Result")
Version = tuple[str, str | None]  # an ETag and a version id

_START_SIZE = 32 << 10  # This holds all of a root that lists up to a hundred parts.
_FETCH_SIZE = 8 << 20
_SECONDS_TO_FIRST_ANSWER = 10  # A server that has never answered is more likely a wrong address.
_MOST_SILENT_SECONDS = 20
_FEWEST_TRIES = 3


class PastTheEnd(OSError):
    """An object ends before the range that was asked for."""


class Opened(NamedTuple):
    """What the first request for an object has found."""

    size: int
    version: Version
    identity: str
    start: bytes


class Bucket:
    """A bucket, or a container of Azure's. Any thread may use it.

    Its methods raise FileNotFoundError, FileChanged or another OSError if something is wrong with
    the object, and otherwise StoreUnavailable.
    """

    def __init__(self, scheme: str, name: str) -> None:
        self._scheme, self._name = scheme, name
        self._lock = threading.RLock()
        self._clients: dict[int | None, Any] = {}
        self._aws: AwsSettings | None = None
        self._has_answered = self._was_let_in = False

    @property
    def aws(self) -> AwsSettings:
        with self._lock:
            self._aws = self._aws or AwsSettings()
            return self._aws

    def client(self, seconds_to_send: int | None = None) -> Any:
        """Return the client for reading, or one that allows time for sending."""
        with self._lock:
            if seconds_to_send not in self._clients:
                self._clients[seconds_to_send] = self._make_client(seconds_to_send)
            return self._clients[seconds_to_send]

    def request(self, url: Url, attempt: Callable[[], _Result]) -> _Result:
        """Call `attempt` until it succeeds or it is time to give up."""
        started, failures = time.monotonic(), list[Failure]()

        def may_pass(error: BaseException) -> bool:
            if _is_ours(error):
                return False
            failures.append(failure := failure_of(error))
            self._has_answered |= failure.kind is not Kind.NETWORK
            if failure.kind is Kind.WRONG_REGION and self._scheme == "s3":
                return len(failures) < _FEWEST_TRIES and self._find_region()
            if failure.kind is Kind.REFUSED and self._was_let_in and failure not in failures[:-1]:
                self._forget_settings()  # Some tool may have put new credentials in a file.
                return True
            return failure.kind in (Kind.PASSING, Kind.NETWORK)

        def is_late(_: object) -> bool:
            seconds = min(
                patience(), patience() if self._has_answered else _SECONDS_TO_FIRST_ANSWER
            )
            return len(failures) >= _FEWEST_TRIES and time.monotonic() - started > seconds

        wait = tenacity.wait_random_exponential(0.05, min(5, patience() / 10))
        retry = tenacity.retry_if_exception(may_pass)
        try:
            result = tenacity.Retrying(stop=is_late, wait=wait, retry=retry, reraise=True)(attempt)
        except BaseException as error:
            if _is_ours(error):
                raise
            raise self._error_for(url, failures, time.monotonic() - started) from None
        self._has_answered = self._was_let_in = True
        return result

    def open(self, url: Url) -> Opened:
        def attempt(options: dict[str, Any]) -> Opened:
            reply = self.client().get(url.key, options=options)
            meta, size = reply.meta, reply.meta["size"]
            start = bytes(_body_of(reply, min(size, _START_SIZE))) if size else b""
            version = version_of(meta)
            server = self.aws.endpoint if self._scheme == "s3" else None
            facts = server, *url, size, version, meta["last_modified"].timestamp()
            return Opened(size, version, identity_of(*facts), start)

        try:
            return self.request(url, lambda: attempt({"range": (0, _START_SIZE)}))
        except PastTheEnd:  # It is empty.
            return self.request(url, lambda: attempt({}))

    def read(
        self, url: Url, size: int, version: Version | None, start: int, end: int
    ) -> memoryview:
        """Return some bytes of an object, which must have this size, and this version if given."""
        options = {"range": (start, end), **({"if_match": version[0]} if version else {})}

        def attempt() -> memoryview:
            reply = self.client().get(url.key, options=options)
            if version and reply.meta["e_tag"] != version[0]:  # A server may ignore the condition.
                raise FileChanged(f"{url} has been replaced")
            if (found := reply.meta["size"]) != size:
                raise PastTheEnd(f"{url} has {found:,} bytes, and should have {size:,}")
            return _body_of(reply, end - start)

        return self.request(url, attempt)

    def fetch(self, url: Url, path: bytes) -> None:
        size, version, _, _ = self.open(url)
        with open(path, "wb") as file, ThreadPoolExecutor(8) as threads:

            def copy(start: int) -> None:
                data = self.read(url, size, version, start, min(start + _FETCH_SIZE, size))
                while data:
                    written = os.pwrite(file.fileno(), data, start)
                    data, start = data[written:], start + written

            list(threads.map(copy, range(0, size, _FETCH_SIZE)))
            os.fsync(file.fileno())

    def is_empty(self, url: Url) -> bool:
        def is_nothing(name: str, size: int) -> bool:
            is_marker = not size and name.removesuffix("_$folder$") == PARTS_FOLDER
            return is_marker or LEFTOVER.fullmatch(name) is not None

        return self.request(url, lambda: all(is_nothing(*entry) for entry in self._list(url)))

    def remove(self, url: Url) -> None:
        try:
            self.request(url, lambda: self.client().delete(url.key))
        except FileNotFoundError:
            return

    def remove_all(self, url: Url) -> None:
        def attempt() -> None:
            if keys := [url.child(name).key for name, _ in self._list(url)]:
                self.client().delete(keys)

        self.request(url, attempt)

    def _list(self, url: Url) -> Iterator[tuple[str, int]]:
        """Yield the name and size of each object below a URL, except the folder's own marker."""
        for page in self.client().list(url.key or None):
            for meta in page:
                if name := meta["path"][len(url.key) :].lstrip("/"):
                    yield name, meta["size"]

    def _make_client(self, seconds_to_send: int | None) -> Any:
        silence = timedelta(seconds=min(max(1, patience() / 4), _MOST_SILENT_SECONDS))
        options: Any = {"read_timeout": silence, "timeout": timedelta(seconds=5 * patience())}
        if seconds_to_send is not None:
            options = {"timeout": silence + timedelta(seconds=seconds_to_send)}
        options["allow_http"] = True  # It is used only for an endpoint that asks for it.
        # The pieces of a multipart upload can be retried only by the client itself.
        retries: Any = {"max_retries": 4 if seconds_to_send else 0}
        if self._scheme == "s3":
            options |= self.aws.client_options()
            arguments = self.aws.store_arguments()
            return S3Store(self._name, client_options=options, retry_config=retries, **arguments)
        kind = GCSStore if self._scheme == "gs" else AzureStore
        return kind(self._name, client_options=options, retry_config=retries)

    def _find_region(self) -> bool:
        with self._lock:
            self.aws.find_region(self._name)
            self._clients.clear()
        return True

    def _forget_settings(self) -> None:
        with self._lock:
            self._aws, self._clients = None, {}

    def _error_for(self, url: Url, failures: list[Failure], seconds: float) -> Exception:
        kind, reason = failures[-1]
        if kind is Kind.MISSING:
            return FileNotFoundError(f"{url} does not exist")
        if kind is Kind.CHANGED:
            return FileChanged(f"{url} has been replaced")
        if kind is Kind.PAST_THE_END:
            return PastTheEnd(f"{url} is shorter than it should be")
        if kind in (Kind.PASSING, Kind.NETWORK):
            return StoreUnavailable(
                f"cannot reach {url}, after {len(failures)} tries in {seconds:.0f} s ({reason}). "
                f"Check the endpoint and the network, or raise ${TIMEOUT_VARIABLE}."
            )
        aws = self._aws
        self._forget_settings()  # The user may put them right, and try again.
        if kind is Kind.NO_BUCKET:
            return StoreUnavailable(f"the bucket {self._name} of {url} does not exist")
        if kind is not Kind.REFUSED:
            return StoreUnavailable(f"a request for {url} failed ({reason})")
        advice = "Check this host's credentials, and that they allow this."
        if aws and aws.is_anonymous:
            advice = "No credentials were sent. Set AWS_PROFILE, or the variables for a key."
        return StoreUnavailable(f"access to {url} was refused ({reason}). {advice}")


def version_of(meta: Any) -> Version:
    if not meta["e_tag"]:
        raise StoreUnavailable("the server sends no ETag, so a replaced store would go unnoticed")
    return meta["e_tag"], meta["version"]


def _body_of(reply: Any, size: int) -> memoryview:
    body = memoryview(reply.bytes())
    if len(body) != size:
        raise TryAgain(f"a reply had {len(body):,} of its {size:,} bytes")
    return body


def _is_ours(error: BaseException) -> bool:
    """Tell our own errors, and those of local files, from the client's."""
    is_local = isinstance(error, OSError) and error.errno is not None
    return is_local or isinstance(error, StoreUnavailable | FileChanged | PastTheEnd)
