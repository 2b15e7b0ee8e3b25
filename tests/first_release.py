"""Experiments in format 1, which fcdb 0.1.0 wrote, with the model and the files that it was given.

They are in `data/first-release.tar.xz`. To write those in `EXPERIMENTS` again, check that release
out and run `PYTHONPATH=CHECKOUT/src python tests/first_release.py`. The archive's other
experiments, which `ingest/test_resuming.py` describes, are kept as they are.
"""

import json
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import fcdb

COMMIT = "093fcc3"
ARCHIVE = Path(__file__).parent / "data" / "first-release.tar.xz"
# The release stored this many rows of each file. Some of the others open as stored ones do.
N_STORED = 8
HEADER = "The patient takes the drug with the water, and the rate of the dose is"
_PAIRS = [
    ("It is", "the", "a"),
    (f"{HEADER} high, so it is", "safe", "not safe"),
    ("The sun rises in the", "east", "west"),
    ("Snow is", "cold. It melts.", "hot. It burns."),
    (f"{HEADER} low, so it is", "weak", "strong"),
    ("A car has", "wheels", "legs"),
    ("Banks lend", "money", "rain"),
    ("Is it red?", "Yes.", "No."),
    (f"{HEADER} high, so we", "wait", "go on"),
    ("A ship can", "sail", "fly"),
    (f"{HEADER} low, so it is", "safe. It is low.", "not"),
    (f"{HEADER} low, so it is said in the notes of the doctor that it is", "fine", "bad"),
]
_ROWS = {
    "pairs": [
        dict(id=f"p{n}", prompt=prompt, correct=right, incorrect=wrong, domain="ab"[n % 2], n=n)
        | ({"contrast_prompt": "We is"} if n == 0 else {})
        for n, (prompt, right, wrong) in enumerate(_PAIRS)
    ],
    "statements": [
        dict(id=f"s{n}", statement=f"{prompt} {answers[n % 2]}", label=1 - n % 2)
        for n, (prompt, *answers) in enumerate(_PAIRS)
    ],
}
# The options that each was given, besides `limit` and `partition_tokens`.
EXPERIMENTS = {
    "all": {},
    "readout": {"attention": "readout"},
    "none": {"attention": "none", "control": False},
    "statements": {},
    "generated": {"template": "raw", "max_new_tokens": 3},
    "interrupted": {},
    "grown": {},
}


def unpack(folder, only=None):
    """Extract the archive, with every experiment or with one, and return `folder`."""
    with tarfile.open(ARCHIVE) as tar:
        for member in tar:
            top, name, *_ = *Path(member.name).parts, None, None
            if top != "db" or only is None or name in (only, "lenses"):
                tar.extract(member, folder, filter="data")
    return folder


def query_file(folder, name):
    return folder / ("statements.jsonl" if name == "statements" else "pairs.jsonl")


def rows(folder, name):
    return [json.loads(line) for line in query_file(folder, name).read_text().splitlines()]


def ingest(folder, name, **options):
    """Run the command that made an experiment, and return the experiment."""
    db = fcdb.open(folder / "db")
    command = db.generate if name == "generated" else db.ingest
    options = EXPERIMENTS[name] | {"partition_tokens": 64, "quiet": True} | options
    command(folder / "model", query_file(folder, name), name=name, **options)
    return db[name]


def _write(folder, name):
    from fcdb.store.folder import ExperimentFolder

    def commit_one(self, partition, *rest, commit=ExperimentFolder.commit):
        if partition.number:
            raise KeyboardInterrupt
        commit(self, partition, *rest)

    if name == "interrupted":
        with patch.object(ExperimentFolder, "commit", commit_one), suppress(KeyboardInterrupt):
            ingest(folder, name, limit=N_STORED)
        return
    if name == "grown":
        ingest(folder, name, limit=N_STORED // 2)
    assert ingest(folder, name, limit=N_STORED).manifest.format_version == 1


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = unpack(Path(temporary))
        for kind, of_kind in _ROWS.items():
            query_file(folder, kind).write_text("".join(f"{json.dumps(r)}\n" for r in of_kind))
        for name in EXPERIMENTS:
            shutil.rmtree(folder / "db" / name, ignore_errors=True)
            _write(folder, name)
        with tarfile.open(ARCHIVE, "w:xz") as tar:
            for file in sorted(path for path in folder.rglob("*") if path.is_file()):
                name = file.relative_to(folder).as_posix()
                if "/." not in name and file.name != "catalog.duckdb":
                    tar.add(file, name)


if __name__ == "__main__":
    main()
