"""Interpreting a failed request: whether waiting may help, and what to tell the user.

obstore's messages can quote keys, tokens and signed URLs, so none is ever shown or chained.
"""

import errno
import re
from dataclasses import dataclass

from fcdb.errors import ReadOnlyError, UnreadableError
from fcdb.store.remote.providers import credentials_help

# How Rust reports a broken assumption. The class cannot be imported, and is not an Exception.
PANIC = "PanicException"
_BAD_CREDENTIALS = re.compile(r"InvalidAccessKeyId|SignatureDoesNotMatch|\w*Token\w*|Authentic\w+")
_NO_CREDENTIALS = re.compile(r"/token\b|must be specified|[Cc]redential")
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName")
# Not implemented, an unsupported version of HTTP, and a full disk.
_PERMANENT_SERVER_ERRORS = ("501", "505", "507")
# S3 sends these with a status of 400, or inside a successful answer to a bulk delete.
_TRANSIENT_CODES = re.compile(r"\b(RequestTimeout|IncompleteBody|SlowDown|InternalError)\b")
_KEY_SERVER_ERROR = r"botocore\.exceptions\.\w*(Connection|Timeout)"
_CAUSES = {
    "connection ?refused": "the connection was refused",
    "dns error": "its host was not found",
    "certificate": "its certificate is not trusted",
    "timed ?out": "it timed out",
    _KEY_SERVER_ERROR: "its credentials could not be renewed",
    "HttpError": "the connection failed",
}


class NoRangesError(UnreadableError):
    """Raised if a web server does not support range requests."""


@dataclass(frozen=True, repr=False)
class Failure:
    """The class name and the message of an exception that obstore raised."""

    kind: str
    text: str

    @property
    def status(self) -> str:
        """The HTTP status, or an empty string if the server did not answer."""
        return self._find(r"status(?: code)?: (\d{3})")

    @property
    def code(self) -> str:
        """The provider's name for the error, such as SlowDown."""
        return self._find(r"<Code>(\w+)</Code>")

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        if not self.status:
            is_network = re.search(f"HttpError|{_KEY_SERVER_ERROR}", self.text)
            return bool(is_network or _TRANSIENT_CODES.search(self.text))
        is_server_error = self.status[0] == "5" and self.status not in _PERMANENT_SERVER_ERRORS
        has_transient_code = bool(_TRANSIENT_CODES.fullmatch(self.code))
        return is_server_error or has_transient_code or self.status in ("408", "429")

    @property
    def is_busy_server(self) -> bool:
        """Whether the object store itself reported overload, which shows that its URL is right.

        A bare 502 or 503 does not, since that is how a proxy reports an unknown host.
        """
        return self.status == "429" or (self.is_transient and bool(self.code))

    @property
    def cause(self) -> str:
        """A short description of the failure for messages, with no credentials or signed URLs."""
        if self.status:
            return f"HTTP {self.status} {self.code}".strip()
        causes = (cause for sign, cause in _CAUSES.items() if re.search(f"(?i){sign}", self.text))
        return next(causes, "its answer was not understood")

    def error(self, url: str, key: str, *, is_write: bool) -> Exception:
        """Return the exception to raise for a request that will not be sent again.

        `url` is the database's URL, and `key` the object's path within it, or empty for a listing.
        """
        code, status, text = self.code, self.status, self.text
        if code in _NO_BUCKET or (not key and status == "404"):
            return UnreadableError(
                f"The bucket of {url} does not exist. Check its name and the endpoint, or create "
                "it: fcdb makes no buckets."
            )
        if self.kind in ("AlreadyExistsError", "PreconditionError"):
            return FileExistsError(errno.EEXIST, "It has been written by another", f"{url}/{key}")
        if name := self._find(r'(?s)Path "(.*?)"(?: contained|:)'):
            return UnreadableError(
                f"{url} cannot be listed, because of the object {name!r}. Its name has a control "
                "character, or a part that is empty, . or .., so rename it with another tool."
            )
        if self.kind == "FileNotFoundError":
            return FileNotFoundError(errno.ENOENT, "No such file", f"{url}/{key}")
        if re.search(r"Range request not supported|non-partial", text):
            return NoRangesError(f"The server of {url} does not answer range requests.")
        if status in ("401", "403") or _BAD_CREDENTIALS.fullmatch(code):
            if is_write and status == "403" and not _BAD_CREDENTIALS.fullmatch(code):
                return read_only(url, "these credentials may not write to it")
            return UnreadableError(
                f"Access to {url} was refused ({code or f'HTTP {status}'}). "
                f"Check {credentials_help(url)}."
            )
        if "redirect without LOCATION" in text or code == "AuthorizationHeaderMalformed":
            return UnreadableError(f"The bucket of {url} is in another region. Set AWS_REGION.")
        if status == "429":
            log_in = f" The hub allows more with {credentials_help(url)}."
            return UnreadableError(
                f"{url} limits the rate of requests (HTTP 429), for longer than "
                "FCDB_OUTAGE_SECONDS lets fcdb wait. Run the same command later: what was fetched "
                f"is cached.{log_in if url.startswith('hf:') else ''}"
            )
        if self.kind == PANIC:
            return UnreadableError(
                f"No request to {url} could be formed. Look for a line break or another stray "
                f"character in the URL, the endpoint and the keys ({credentials_help(url)})."
            )
        if self.kind == "ValueError" or _NO_CREDENTIALS.search(text.replace(key, "")):
            return UnreadableError(
                f"No usable credentials were found for {url}. "
                f"Check the URL, and {credentials_help(url)}."
            )
        if status == "501":
            return read_only(url, "its server lacks the conditional writes that keep data safe")
        return UnreadableError(
            f"{url} cannot be reached ({self.cause}). Check the network, and any endpoint "
            "that you have set, then run the same command again. What was committed is safe."
        )

    def _find(self, pattern: str) -> str:
        found = re.search(pattern, self.text)
        return found[1] if found else ""


def read_only(url: str, reason: str) -> ReadOnlyError:
    """Return the error for a write to a database that is read-only for this `reason`."""
    return ReadOnlyError(
        f"{url} is read-only: {reason}. It can still be read. To add to it, get write "
        "access, or work in a copy of the database. For a report, give `--out`."
    )
