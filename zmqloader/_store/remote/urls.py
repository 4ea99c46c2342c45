"""Checks a store's URL, and splits it."""

import re
from typing import NamedTuple

from zmqloader._base.errors import StoreError

_SCHEMES = "s3", "gs", "az"


class Url(NamedTuple):
    """The address of an object, or of the objects below it. The key is taken as it is written."""

    scheme: str
    bucket: str
    key: str

    def child(self, name: str) -> "Url":
        return self._replace(key=f"{self.key}/{name}" if self.key else name)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")


def parse_url(text: str) -> Url:
    """Split a URL, or raise a StoreError, which never quotes one that may hold a secret."""
    scheme, _, rest = text.partition("://")
    bucket, _, key = rest.rstrip("/").partition("/")
    if scheme.lower() not in _SCHEMES:
        raise StoreError(
            f"a store's URL must start with s3://, gs:// or az://, and not with {scheme}://. For "
            "another S3 service, write s3://BUCKET/PATH and set AWS_ENDPOINT_URL."
        )
    if re.search("[@:?]", bucket) or re.search(r"\?.*=", key):
        raise StoreError(
            f"a store's URL must not hold credentials, a port or options. Write {scheme}://BUCKET/"
            "PATH, and give the rest in environment variables or a profile."
        )
    if not re.fullmatch(r"[A-Za-z0-9$][A-Za-z0-9._-]*", bucket):
        raise StoreError(f"a store's URL needs a bucket's name after {scheme}://")
    if key and ({"", ".", ".."} & set(key.split("/")) or re.search(r"[\0-\x1f\x7f]", key)):
        raise StoreError(
            f"the path in the URL {text!r} has //, /./, /../ or a control character, which the "
            "cloud client cannot address"
        )
    return Url(scheme.lower(), bucket, key)
