"""Writing the built-in set out, as a starting point for one's own."""

import csv
import json
from typing import TextIO

from fcdb.queries.mapping import KEYWORD_ROLES, PAIR_ROLES
from fcdb.queries.readers import builtin_queries

_COLUMNS = ("id", "domain", "category", *PAIR_ROLES, *KEYWORD_ROLES)


def export_builtin(file: TextIO, *, as_jsonl: bool) -> None:
    rows = [{name: getattr(q, name) for name in _COLUMNS} | q.extras for q in builtin_queries()]
    if as_jsonl:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        return
    writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {name: "; ".join(row[name]) for name in KEYWORD_ROLES} for row in rows)
