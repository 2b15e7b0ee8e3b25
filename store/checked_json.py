"""JSON objects that carry a checksum, so that corruption is detected when they are read."""

import hashlib
import json
from typing import Any


def digest(value: object) -> str:
    """Return a short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def dump_checked(fields: dict[str, Any], indent: int | None = None) -> bytes:
    """Return `fields` as JSON, with a `checksum` field added."""
    return json.dumps(fields | {"checksum": digest(fields)}, indent=indent).encode() + b"\n"


def verified(fields: dict[str, Any], *, required: bool) -> dict[str, Any]:
    """Return the fields without their `checksum`, or raise ValueError if it does not match them.

    A missing checksum is an error only if `required` is true.
    """
    contents = {name: value for name, value in fields.items() if name != "checksum"}
    if (required or "checksum" in fields) and fields.get("checksum") != digest(contents):
        raise ValueError("its checksum does not match")
    return contents
