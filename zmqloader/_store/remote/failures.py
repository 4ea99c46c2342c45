"""Says what a failed request means, in words that hold no credentials.

A server's error may quote the key's id, a token or the signed request. So only its status and its
code are passed on. The client gives those as text.
"""

import enum
import os
import re
from typing import NamedTuple

_STATUS = re.compile(r"status code: (\d{3})([A-Za-z ]*)")
_CODE = re.compile(r"<Code>([A-Za-z.]+)</Code>")
_HOST = re.compile(r"https?://(?:[^/\s]*@)?([^/\s?\"]+)")
_NO_BUCKET = "NoSuchBucket", "ContainerNotFound"
_WRONG_REGION = "AuthorizationHeaderMalformed", "IllegalLocationConstraintException"
_BAD_CREDENTIALS = "ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"
_PASSING = "RequestTimeout", "NoSuchUpload", "IncompleteBody", "InternalError", "SlowDown"
_NETWORK_TROUBLE = {
    "Connection refused": "the connection was refused",
    "dns error": "its name was not found",
    "NetworkUnreachable": "the network is unreachable",
    "InvalidCertificate": "its certificate is not trusted",
    "TimedOut": "it did not answer in time",
    "HttpError": "the connection broke",
}


class Kind(enum.Enum):
    PASSING = enum.auto()  # The server has answered, and another try may succeed.
    NETWORK = enum.auto()  # The server has not answered.
    MISSING = enum.auto()
    NO_BUCKET = enum.auto()
    REFUSED = enum.auto()
    CHANGED = enum.auto()  # A condition of the request did not hold.
    PAST_THE_END = enum.auto()
    WRONG_REGION = enum.auto()
    OTHER = enum.auto()


class Failure(NamedTuple):
    kind: Kind
    reason: str


class TryAgain(Exception):
    """A reply was not what it should be. The message says how."""


def failure_of(error: BaseException) -> Failure:
    """Classify an error of the cloud client."""
    text = str(error)
    if isinstance(error, TryAgain):
        return Failure(Kind.PASSING, text)
    if "redirect without LOCATION" in text:
        return Failure(Kind.WRONG_REGION, "the bucket is in another region")
    if status := _STATUS.search(text):
        code = found[1] if (found := _CODE.search(text)) else ""
        reason = f"{status[1]} {code or status[2].strip()}"
        return Failure(_kind_of(int(status[1]), code), reason)
    if "InvalidListResponse" in text:
        return Failure(Kind.PASSING, "a listing was incomplete")
    name = type(error).__name__
    if name in ("PreconditionError", "AlreadyExistsError"):
        return Failure(Kind.CHANGED, "the object has changed")
    if name == "UnauthenticatedError":
        return Failure(Kind.REFUSED, "the credentials could not be renewed")
    for sign, reason in _NETWORK_TROUBLE.items():
        if sign in text and "BadScheme" not in text:
            host = _HOST.search(text)
            return Failure(Kind.NETWORK, f"{host[1]}: {reason}" if host else reason)
    if code := _CODE.search(text):  # S3 can report an error with the status 200.
        return Failure(_kind_of(200, code[1]), code[1])
    return Failure(Kind.OTHER, describe(error))


def describe(error: BaseException) -> str:
    """Return the first line of an unforeseen error, without URLs' secrets or those of variables."""
    text = str(error)
    for name, value in os.environ.items():
        if re.search("KEY|SECRET|TOKEN|PASSWORD|SAS", name) and len(value.strip()) > 3:
            text = text.replace(value.strip(), "...")
    line = re.sub(r"(?<=://)[^/\s]*@|\?\S+|<.*", "", text.partition("\n")[0])
    return f"{type(error).__name__}: {line[:300]}"


def _kind_of(status: int, code: str) -> Kind:
    if code in _PASSING or status in (408, 429) or (status >= 500 and status != 501):
        return Kind.PASSING
    if code in _NO_BUCKET:
        return Kind.NO_BUCKET
    if code in _WRONG_REGION:
        return Kind.WRONG_REGION
    if code in _BAD_CREDENTIALS or status in (401, 403):
        return Kind.REFUSED
    kinds = {404: Kind.MISSING, 409: Kind.CHANGED, 412: Kind.CHANGED, 416: Kind.PAST_THE_END}
    return kinds.get(status, Kind.OTHER)
