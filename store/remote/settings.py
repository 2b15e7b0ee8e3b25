"""The environment variables that tune remote databases."""

import math
import os
from pathlib import Path

from fcdb.errors import UsageError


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
