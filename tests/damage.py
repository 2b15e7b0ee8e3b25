"""Ways to damage or to forge a database's files."""

import json

import pandas as pd

from fcdb.store import results
from fcdb.store.checked_json import dump_checked
from fcdb.store.folder import CallLog, ExperimentFolder
from fcdb.store.materialize import Part, materialize
from fcdb.store.tables import TABLES


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[40] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-30]),
    "altered": flip_a_byte,
}


def forge(file, **changes):
    """Change some fields of a JSON file, and give it the checksum that goes with them."""
    fields = json.loads(file.read_text()) | changes
    del fields["checksum"]
    file.write_bytes(dump_checked(fields))


def write_findings(folder, text=""):
    """A table that was made from the patches and the transfers, without running the analyses."""
    folder = ExperimentFolder(
        folder.root, folder.name, CallLog(call={"operation": "", "arguments": {}})
    )
    for table in ("patching", "cross_transfer"):
        results.note_input(folder, table)
    rows, parts = pd.DataFrame({"text": [text]}), [Part(TABLES["findings"])]
    materialize(folder, parts, lambda output: output.append("findings", rows), replace=True)
