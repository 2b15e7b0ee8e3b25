"""One timed ingest, the same work as a task for a peer, and a check that both stored the same."""

import shutil
import statistics
from pathlib import Path

import numpy as np
import torch
from peers import timed

import fcdb
from fcdb.model.loaded_model import LoadedModel
from fcdb.store.files import folder_bytes

CHECKED_RUNS = 60


def preloaded(model, tokenizer):
    source = LoadedModel(model, tokenizer)
    _ = source.revision  # Hashing the weights counts as loading them.
    return source


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def time_ingest(source, queries, folder, **options):
    """Into a new database, so with its planning, start-up check, lens and commits."""
    db = fcdb.open(emptied(folder))
    return timed(lambda: db.ingest(source, queries, name="timed", quiet=True, **options))


def array_bytes(exp):
    return folder_bytes(exp.path / "activations.zarr")


def runs_of(exp):
    """The query, the name and the token ids of each run."""
    return exp.sql("""SELECT query_id, run, list(token_id ORDER BY position) FROM tokens
                      GROUP BY ALL ORDER BY ALL""").fetchall()


def unique_tokens(exp):
    counted = "SELECT sum(if(run IN ('query', 'text'), n_tokens, n_tokens - n_stem)) FROM runs"
    return exp.sql(counted).fetchall()[0][0]


def largest_difference(exp, runs, layout, folder, dtype=torch.float32):
    """Over runs of every length: of a state, relative to its length, or of an attention weight."""
    stored = [(number, row) for number, places in enumerate(layout) for row in range(len(places))]
    worst = []
    for number, row in stored[:: max(len(stored) // CHECKED_RUNS, 1)]:
        places = layout[number]
        ours, width = exp.run(*runs[places[row]][:2]), len(runs[places[0]][2])
        n_layers, n, n_units = ours.hidden.shape
        values = torch.from_numpy(np.fromfile(Path(folder, str(number)), np.uint8)).view(dtype)
        hidden, attention = values.tensor_split([n_layers * len(places) * width * n_units])
        hidden = hidden.view(n_layers, len(places), width, -1)[:, row, :n].float().numpy()
        attention = attention.view(n_layers - 1, len(places), -1, width, width)[:, row, :, :n, :n]
        apart = np.linalg.norm(ours.hidden.values - hidden, axis=-1)
        worst.append((apart / np.linalg.norm(hidden, axis=-1)).max())
        worst.append(np.abs(ours.attention.values - attention.float().numpy()).max())
    return float(np.max(worst))


def spread(values, digits=1):
    """The median, and the range."""
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def print_times(title, seconds):
    print(title)
    for name, values in seconds.items():
        ratio = statistics.median(values) / statistics.median(seconds["fcdb"])
        print(f"  {name:<24}{spread(values, 2):<26}{ratio:5.2f} x fcdb's seconds", flush=True)
