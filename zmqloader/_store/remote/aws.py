"""Finds the credentials, region and endpoint that AWS's own tools would use.

The cloud client reads variables, but knows nothing of profiles or single sign-on. boto3 does. It
takes longer to import than a store takes to open, so it is asked only if it could know more.
"""

import os
import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreUnavailable

# Other errors may quote what a program for credentials has printed.
_SAFE_TO_QUOTE = "ProfileNotFound", "ConfigParseError", "PartialCredentialsError"
_SIGN_ON = "SSO", "TokenRetrieval"
_SENT_AS_HEADERS = "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"


class AwsSettings:
    """The keyword arguments for an S3Store, and a boto3 client with the same settings."""

    def __init__(self) -> None:
        variable = os.environ.get
        self.region = variable("AWS_REGION") or variable("AWS_DEFAULT_REGION")
        self.endpoint = (
            variable("AWS_ENDPOINT_URL_S3")
            or variable("AWS_ENDPOINT_URL")
            or variable("AWS_ENDPOINT")
        )
        self.is_anonymous = variable("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "yes", "on")
        self._certificates = variable("AWS_CA_BUNDLE")
        self._credentials: Any = None
        has_keys = variable("AWS_ACCESS_KEY_ID") and variable("AWS_SECRET_ACCESS_KEY")
        if _has_profiles() or not (has_keys or self.is_anonymous):
            self._ask_boto()
        if self.endpoint and not re.fullmatch(r"https?://[!-~]+", self.endpoint):
            raise StoreUnavailable(
                "the S3 endpoint must start with https:// or http://, and have no spaces. Check "
                "$AWS_ENDPOINT_URL, or endpoint_url in the profile."
            )
        for name in _SENT_AS_HEADERS:
            if not re.fullmatch("[!-~]*", variable(name, "")):
                raise StoreUnavailable(f"${name} has a space, a line break or another stray sign")

    def store_arguments(self) -> dict[str, Any]:
        config: dict[str, Any] = {"region": self.region or "us-east-1"}
        config["skip_signature"] = self.is_anonymous
        if self.endpoint:
            config["endpoint"] = self.endpoint.rstrip("/")
        provider = self._current_credentials if self._credentials else None
        return {"config": config, "credential_provider": provider}

    def client_options(self) -> dict[str, Any]:
        if not self._certificates:
            return {}
        return {"root_certificate": Path(self._certificates).expanduser().read_bytes()}

    def boto_client(self) -> Any:
        import boto3
        import botocore.config

        signature = botocore.UNSIGNED if self.is_anonymous else None
        config = botocore.config.Config(signature_version=signature, retries={"mode": "standard"})
        return boto3.Session().client("s3", self.region, endpoint_url=self.endpoint, config=config)

    def find_region(self, bucket: str) -> None:
        """Ask where a bucket is. Even a refusal says that."""
        from botocore.exceptions import BotoCoreError, ClientError

        with suppress(BotoCoreError):
            try:
                reply = self.boto_client().head_bucket(Bucket=bucket)
            except ClientError as error:
                reply = error.response
            headers = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {})
            self.region = headers.get("x-amz-bucket-region", self.region)

    def _ask_boto(self) -> None:
        import botocore.session
        from botocore.configprovider import ConfiguredEndpointProvider

        try:
            session = botocore.session.Session()
            files = session.full_config, session.get_scoped_config()
            self.endpoint = self.endpoint or ConfiguredEndpointProvider(*files, "s3").provide()
            self.region = self.region or session.get_config_variable("region")
            self._certificates = session.get_config_variable("ca_bundle")
            self._credentials = None if self.is_anonymous else session.get_credentials()
            if self._credentials:
                self._current_credentials()
        except Exception as error:
            name = type(error).__name__
            reason = str(error) if name in _SAFE_TO_QUOTE else name
            if any(word in name for word in _SIGN_ON):
                reason += ". Run `aws sso login`."
            raise StoreUnavailable(f"cannot get AWS credentials: {reason}") from None
        self.is_anonymous = not self._credentials

    def _current_credentials(self) -> dict[str, Any]:
        """The client asks again 5 minutes before the end, and boto3 renews them when it must."""
        frozen = self._credentials.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(timezone.utc) + timedelta(minutes=6),
        }


def _has_profiles() -> bool:
    config = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    named = os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE")
    return bool(named) or os.path.isfile(config)
