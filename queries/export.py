"""Writing a built-in set out, as a starting point for one's own."""

import csv
import json
from typing import TextIO

from fcdb.queries.roles import KEYWORD_ROLES, PAIR_ROLES
from fcdb.queries.schema import LabelledQuery

_COLUMNS = ("id", "domain", "category", *PAIR_ROLES, "contrast_prompt", *KEYWORD_ROLES)


def export_pairs(queries: list[LabelledQuery], file: TextIO, *, as_jsonl: bool) -> None:
    rows = [{name: getattr(query, name) for name in _COLUMNS} | query.extras for query in queries]
    if as_jsonl:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        return
    writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {name: "; ".join(row[name]) for name in KEYWORD_ROLES} for row in rows)
