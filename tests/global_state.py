"""A script that uses an installed fcdb on a model's folder, and prints the settings that changed.

Libraries change some settings when they are first imported or used, with or without fcdb. So that
is done before the first reading.
"""

import ast
import csv
import gc
import importlib
import json
import locale
import logging
import multiprocessing
import os
import pickle
import pkgutil
import random
import signal
import sys
import urllib.request
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import dask
import matplotlib
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import sklearn
import threadpoolctl
import torch
import transformers
import typer
import xarray as xr
import zarr
from huggingface_hub.utils import are_progress_bars_disabled

PACKAGE = Path(find_spec("fcdb").origin).parent


def settings():
    loggers = {"root": logging.root} | logging.root.manager.loggerDict
    return {
        "environment": dict(os.environ),
        "warnings": dict.fromkeys(
            [*warnings.filters, warnings.formatwarning, warnings.showwarning]
        ),
        "logging": {
            name: (logger.level, list(logger.handlers))
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger) and (logger.level or logger.handlers)
        },
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "python": {
            "folder": Path.cwd(),
            "path": list(sys.path),
            "streams": (sys.stdout, sys.stdout.encoding, sys.stderr, sys.excepthook),
            "limits": (sys.getrecursionlimit(), csv.field_size_limit()),
            "collector": (gc.isenabled(), gc.get_threshold()),
            "locale": locale.setlocale(locale.LC_ALL),
            "start method": multiprocessing.get_start_method(allow_none=True),
        },
        "seeds": {
            "python": hash(random.getstate()),
            "numpy": hash(pickle.dumps(np.random.get_state())),
            "torch": hash(torch.get_rng_state().numpy().tobytes()),
        },
        "threads": {
            pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()
        }
        | {"torch": torch.get_num_threads(), "arrow": (pa.cpu_count(), pa.io_thread_count())},
        "numpy": np.geterr() | np.get_printoptions(),
        "pandas": {name: repr(value) for name, value in pd.options.d.items()},
        "xarray": dict(xr.get_options()),
        "dask": {name: repr(value) for name, value in dask.config.config.items()},
        "zarr": {name: repr(value) for name, value in zarr.config.config.items()},
        "numcodecs": numcodecs.registry.codec_registry | {"threads": numcodecs.blosc.use_threads},
        "sklearn": sklearn.get_config(),
        # Reading rcParams["backend"] would choose one.
        "matplotlib": dict(dict.items(matplotlib.rcParams)) | {"maps": list(matplotlib.colormaps)},
        "torch": {
            "gradients": torch.is_grad_enabled(),
            "defaults": (torch.get_default_dtype(), torch.get_default_device()),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "matmul": torch.get_float32_matmul_precision(),
            "cuda matmul": torch.backends.cuda.matmul.fp32_precision,
            "cpu matmul": torch.backends.mkldnn.matmul.fp32_precision,
        },
        "transformers": {
            "verbosity": transformers.logging.get_verbosity(),
            "bars": (transformers.logging.is_progress_bar_enabled(), are_progress_bars_disabled()),
        },
    }


def changes(before):
    return {
        f"{group}: {name}": f"{before[group].get(name, 'unset')} -> {now.get(name, 'unset')}"
        for group, now in settings().items()
        for name in before[group].keys() | now.keys()
        if before[group].get(name, "unset") != now.get(name, "unset")
    }


def import_libraries():
    """Run every statement by which fcdb imports a library."""
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and "fcdb" not in ast.unparse(node):
                with suppress(ImportError):  # It is optional, or names only a type.
                    exec(ast.unparse(node), {})


def import_fcdb():
    """Import every module, and return their files."""
    modules = pkgutil.walk_packages([str(PACKAGE)], "fcdb.")
    return [importlib.import_module(module.name).__file__ for module in modules]


def use_fcdb(model):
    from reports import draw_without_saving

    import fcdb.cli
    from fcdb.report import section_views

    # Every figure is drawn, but they are all saved in one way, so saving one is enough.
    renderers = iter([section_views.render])
    section_views.render = lambda *figure: next(renderers, draw_without_saving)(*figure)
    # Calling the app itself would have Typer replace sys.excepthook.
    command = typer.main.get_command(fcdb.cli.build_app())
    command(["run", "--model", model, "--limit", "30", "--template", "raw"], standalone_mode=False)
    db = fcdb.open()
    db.one().patch("mlp", where="ordinal = 0")
    Path("texts.csv").write_text("text,label\nSnow is cold,1\nSnow is hot,0\n")
    texts = db.ingest(model, "texts.csv", name="texts")
    texts.lens(texts.states()).compute()
    db.generate(model, limit=2, max_new_tokens=2, template="raw", name="generated")
    db.verify()
    with texts.explore() as explorer:
        for address in (explorer.url, explorer.url.replace("/texts", "/panels/texts")):
            print(urllib.request.urlopen(address).read().decode())


if __name__ == "__main__":
    gc.set_threshold(50_000)  # For speed, as is the freezing below.
    import_libraries()
    transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="cpu")
    torch.set_float32_matmul_precision("high")  # As notebooks do. fcdb must put it back.
    first = settings()
    found = {"files": import_fcdb(), "changed by importing": changes(first)}
    use_fcdb(sys.argv[1])
    print(json.dumps(found | {"changed by use": changes(first)}))
    gc.freeze()
