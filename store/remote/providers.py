"""From a database's URL to an obstore client, with credentials from the provider's usual places."""

import math
import os
import re
from calendar import timegm
from contextlib import suppress
from datetime import timedelta
from email.utils import formatdate, parsedate_to_datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from fcdb.errors import UsageError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_S3, _GCS, _AZURE, _WEB = ("s3", "s3a"), ("gs",), ("az", "abfs", "abfss"), ("https", "http", "hf")
_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(/.*)?")
_VARIABLES = ("AWS_", "GOOGLE_", "SERVICE_ACCOUNT", "AZURE_", "HF_", "FCDB_")
_ENDPOINTS = (
    *("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    *("AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL"),
)
_SINGLE_LINE = re.compile(
    r"(AWS|AZURE|GOOGLE)_(?!SERVICE_ACCOUNT_KEY)\w*(KEY|TOKEN|SECRET|REGION|_ID|_NAME|_URI)"
)
# obstore repeats one page of a listing, or one part of a large upload, where fcdb could only start
# again. But it cannot check a lease or tell the user, so longer waits are left to `outages`.
QUICK_RETRIES: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=1)}
# obstore keeps a profile's keys for at most this long. botocore renews temporary ones only when it
# is asked for them in their last minutes.
KEY_CACHE_TIME = timedelta(seconds=30)


def checked_url(given: str) -> str:
    """Return a database's URL in normalised form, or raise UsageError if it is not acceptable.

    It must have a supported scheme, and no credentials or query. No error repeats the URL, since
    it may hold a secret.

    >>> checked_url("S3:/bucket/db/")
    's3://bucket/db'
    """
    scheme, _, rest = given.strip().partition(":")
    scheme, parts = scheme.lower(), [part for part in rest.split("/") if part]
    if scheme not in (*_S3, *_GCS, *_AZURE, *_WEB):
        raise UsageError(
            f"{scheme}:// starts a URL that fcdb cannot open. A database is a folder on a local or "
            "mounted disk, or is at s3://, gs://, az://, https:// or hf://datasets/. Give a "
            "folder's path in full if its name has a colon."
        )
    # A secret may have slashes in it. Azure has CONTAINER@ACCOUNT, and the hub has NAME@REVISION.
    if re.search(r"[?#]|:.*@" if scheme in (*_AZURE, "hf") else r"[?#@]", rest):
        raise UsageError(
            "A database's URL cannot hold a user, a password, a token or a query, because fcdb "
            "prints it. Put credentials in the provider's environment variables."
        )
    url = f"{scheme}://{'/'.join(parts)}"
    if scheme == "hf" and not _HUB.fullmatch(url):
        raise UsageError("Write this URL as hf://datasets/OWNER/NAME, with an optional @REVISION.")
    if not parts or {".", ".."}.intersection(parts) or not url.isprintable():
        raise UsageError(f"Write this URL as {scheme}://BUCKET_OR_HOST/FOLDER, with no . or ..")
    return url


def is_on_web(url: str) -> bool:
    """Return whether a URL is on a web server, whose files cannot be listed or changed."""
    return url.partition(":")[0] in _WEB


def environment() -> tuple[tuple[str, str], ...]:
    """Return (name, value) for each environment variable that can affect `connect`."""
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith(_VARIABLES))


def credentials_help(url: str) -> str:
    """Return a phrase for error messages that names the credentials which a URL needs."""
    scheme = url.partition(":")[0]
    if scheme in _S3:
        return "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    if scheme in _GCS:
        return "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`"
    if scheme in _AZURE:
        return "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY"
    return "HF_TOKEN, or `hf auth login`" if scheme == "hf" else "that its files are public"


def connect(url: str, seconds: float, *, uploads: bool) -> "ObjectStore":
    """Return an obstore client for the database at `url`, with a timeout of `seconds`.

    With `uploads`, the timeout covers a whole request. Otherwise it covers each read of a response.
    """
    from obstore.store import HTTPStore, from_url

    scheme, _, rest = url.partition("://")
    options: Any = {"timeout": timedelta(seconds=seconds) if uploads else timedelta(days=1)}
    if not uploads:
        options["read_timeout"] = timedelta(seconds=seconds)
    if scheme in _WEB:
        url, options["default_headers"] = _web_address(url)
        options["allow_http"] = url.startswith("http://")
        # Each retry would count against a rate limit.
        return HTTPStore(url, client_options=options, retry_config={"max_retries": 0})
    _check_variables("AWS_" if scheme in _S3 else "GOOGLE_" if scheme in _GCS else "AZURE_")
    more = _aws_profile(url) if scheme in _S3 else {}
    endpoints = (more.get("endpoint", ""), *(os.environ.get(name, "") for name in _ENDPOINTS))
    if any(endpoint.startswith("http://") for endpoint in endpoints):
        options["allow_http"] = True
    bucket, slash, prefix = rest.partition("/")
    address = f"{scheme}://{bucket}{slash}{quote(prefix)}"
    return from_url(address, client_options=options, retry_config=QUICK_RETRIES, **more)


def rate_limit_seconds(url: str, key: str) -> float:
    """Ask a web server how many seconds to wait after an HTTP 429, or return 0 if it does not say.

    This sends a HEAD request for the file `key` of the database at `url`. A bucket always gives 0.
    """
    if not is_on_web(url):
        return 0
    from huggingface_hub import get_session
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    address, headers = _web_address(url)
    # obstore does not pass on the headers of an error, so this asks once more. Whatever goes wrong
    # with that, the caller still has its own pauses.
    with suppress(Exception):
        answer = get_session().head(
            f"{address}/{quote(key)}",
            headers=headers,
            follow_redirects=False,
            timeout=timeout_seconds(),
        )
        limit = parse_ratelimit_headers(answer.headers)
        if limit and limit.remaining == 0:
            return limit.reset_in_seconds + 1  # The header counts whole seconds.
        asked = answer.headers.get("Retry-After", "0")
        if asked.isdecimal():
            return int(asked)
        # It is a date, by the server's clock, which may differ from this machine's.
        now = answer.headers.get("Date") or formatdate(usegmt=True)
        return max(_timestamp(asked) - _timestamp(now), 0)
    return 0


def _timestamp(http_date: str) -> float:
    """Return the POSIX time of an HTTP date, which is in UTC even if it names no zone."""
    return timegm(parsedate_to_datetime(http_date).utctimetuple())


def _check_variables(prefix: str) -> None:
    """Raise UsageError if a credential or endpoint in the environment is malformed.

    Only variables that begin with `prefix`, such as "AWS_", are checked. A malformed value would
    make obstore panic or sign requests wrongly.
    """
    for name, value in environment():
        if name.startswith(prefix) and name in _ENDPOINTS and value:
            _check_endpoint(name, value)
        elif name.startswith(prefix) and _SINGLE_LINE.fullmatch(name):
            _check_single_line(name, value)


def _check_single_line(name: str, value: str) -> None:
    if value != value.strip() or not value.isprintable():
        raise UsageError(
            f"{name} has a line break, a control character or surrounding white space, as "
            "happens when it is pasted or read from a file. Set it again without that."
        )


def _check_endpoint(name: str, value: str) -> None:
    _check_single_line(name, value)
    if not re.fullmatch(r"https?://[^\s\"<>]+", value):
        raise UsageError(f"Set {name} to a URL without spaces, such as https://HOST:PORT.")


def _web_address(url: str) -> tuple[str, dict[str, str]]:
    """Return the address of the files, and the header that a private dataset on the hub needs."""
    if not url.startswith("hf://"):
        return url, {}
    from huggingface_hub import constants, get_token

    [(repository, revision, folder)] = _HUB.findall(url)
    hub = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
    _check_endpoint("HF_ENDPOINT", hub)
    revision = quote(unquote(revision or "main"), safe="")
    headers = {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
    return f"{hub}/datasets/{repository}/resolve/{revision}{quote(folder)}", headers


def _aws_profile(url: str) -> dict[str, Any]:
    """Return obstore's options for the AWS profile in ~/.aws, which obstore does not read.

    They are empty if there is no profile, or if the environment gives keys or turns signing off.
    Raise UsageError if it is clear that no credentials can be found.
    """
    env = os.environ
    if any(map(env.get, ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"))):
        return {}
    if env.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1"):
        return {}
    files = (
        env.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        env.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    if "AWS_PROFILE" in env or any(Path(file).expanduser().is_file() for file in files):
        return _from_boto3(url)
    is_in_container = any(name.startswith("AWS_CONTAINER_CREDENTIALS") for name in env)
    if env.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" and not is_in_container:
        raise _no_credentials(url)
    return {}


def _from_boto3(url: str) -> dict[str, Any]:
    try:
        import boto3
        import botocore.session
        from botocore.exceptions import BotoCoreError
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise UsageError(
            "Reading an AWS profile needs boto3. Run `pip install boto3`, or set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None
    try:
        session = botocore.session.Session()
        # boto3 does not read AWS_REGION, and obstore prefers boto3's region to it.
        region = os.environ.get("AWS_REGION") or None
        profile = boto3.Session(botocore_session=session, region_name=region)
        provider = Boto3CredentialProvider(profile, ttl=KEY_CACHE_TIME)
        is_given = any(name.startswith("AWS_ENDPOINT") for name in os.environ)
        endpoint = not is_given and session.get_scoped_config().get("endpoint_url")
        return {"credential_provider": provider} | ({"endpoint": endpoint} if endpoint else {})
    except (BotoCoreError, ValueError):
        raise _no_credentials(url) from None


def _no_credentials(url: str) -> UsageError:
    return UsageError(
        f"No credentials were found for {url}. Set {credentials_help(url)}. For a public bucket, "
        "set AWS_SKIP_SIGNATURE=true."
    )


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("FCDB_CACHE_DIR") or f"{caches}/fcdb").expanduser()


def cache_bytes() -> int:
    return int(_number("FCDB_CACHE_GB", 10, least=0) * 10**9)


def lease_seconds() -> float:
    return _number("FCDB_LEASE_SECONDS", 30, least=0.1)


def outage_seconds() -> float:
    return _number("FCDB_OUTAGE_SECONDS", 900, least=0)


def timeout_seconds() -> float:
    return _number("FCDB_TIMEOUT_SECONDS", 30, least=0.1)


def _number(name: str, default: float, least: float) -> float:
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = math.nan
    if not least <= value < math.inf:
        raise UsageError(f"Set {name} to a number of at least {least}, or unset it.")
    return value
