"""The program that a worker runs: it computes the views that the server asks for, one at a time."""

import gc
import json
import os
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from threading import Thread, get_ident
from typing import Any

from fcdb.database import Database
from fcdb.errors import FcdbError, in_shell
from fcdb.explorer.page import TEMPLATES, Page
from fcdb.explorer.views import VIEWS
from fcdb.explorer.workers import CANCEL, DONE
from fcdb.report.charts import Curves
from fcdb.report.markup import render
from fcdb.store import sandbox
from fcdb.terminal import in_quiet_call, progress_listener

# Operations import these on first use, which would add seconds to the first view of each kind.
_IMPORTED_LATE = ("sklearn.decomposition", "dask.array", "fcdb.analysis.predictions.from_states")
N_REHEARSED, MAX_REHEARSED_LENS_VALUES = 2, 2**26


@dataclass
class ViewRequest:
    view: str
    arguments: dict[str, list[str]]
    is_cancelled: bool = False


class Channel:
    """The pipe to the server. Threads work it, so that an interrupt cannot cut a message short."""

    def __init__(self, pipe: Connection) -> None:
        self.requests: SimpleQueue[ViewRequest] = SimpleQueue()
        self.outgoing: SimpleQueue[bytes] = SimpleQueue()
        self.running: ViewRequest | None = None
        self._pipe, self._main = pipe, get_ident()
        signal.signal(signal.SIGINT, lambda *_: self.raise_if_cancelled())
        for work in (self._read, self._write):
            Thread(target=work, daemon=True).start()

    def send(self, **message: Any) -> None:
        self.outgoing.put(json.dumps(message).encode())

    def raise_if_cancelled(self) -> None:
        if self.running and self.running.is_cancelled:
            self.running = None
            raise KeyboardInterrupt

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if (message := self._pipe.recv_bytes()) != CANCEL:
                    self.requests.put(latest := ViewRequest(*json.loads(message)))
                else:
                    latest.is_cancelled = True
                    sandbox.interrupt()
                    signal.pthread_kill(self._main, signal.SIGINT)
        os._exit(0)  # The server has gone, and so any work is for nobody.

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                self._pipe.send_bytes(self.outgoing.get())


def _warm_up(db: Database) -> None:
    """Do what only the first call of its kind does, so that no view has to wait for it."""
    for module in _IMPORTED_LATE:
        import_module(module)
    for name in TEMPLATES.list_templates():
        TEMPLATES.get_template(name)
    render(Curves("", "", []), "")
    for name in db.experiments[:N_REHEARSED] if isinstance(db.path, Path) else ():
        # A view reports its own error when it is opened, and must not stop the whole explorer.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            _rehearse(db, name)
    # Otherwise the collector runs many times in each view, and goes through what the imports made.
    gc.freeze()
    gc.set_threshold(50_000)


def _rehearse(db: Database, name: str) -> None:
    """Compute an experiment's overview and its shortest text, unless its lens is slow to load."""
    exp, arguments = db[name], {"experiment": [name]}
    if exp.manifest.shape.n_vocab * exp.manifest.shape.n_units <= MAX_REHEARSED_LENS_VALUES:
        shortest = "SELECT query_id FROM runs ORDER BY n_tokens LIMIT 1"
        arguments["query"] = exp.sql(shortest).df()["query_id"].tolist()
    for view in ("", "text"):
        Page(db, view, arguments, "", lambda **_: None).show(VIEWS[view])


def _serve(db: Database, token: str, channel: Channel) -> None:
    request = channel.requests.get()
    try:
        try:
            channel.running = request
            channel.raise_if_cancelled()
            Page(db, request.view, request.arguments, token, channel.send).show(VIEWS[request.view])
        finally:
            channel.running = None
    except (Exception, KeyboardInterrupt) as error:
        if not request.is_cancelled:  # DuckDB and dask turn an interrupt into errors of their own.
            traceback.print_exc()
            channel.send(error=f"This is a fault in fcdb: {error!r}. The terminal has the details.")
    channel.outgoing.put(DONE)


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    location, token = json.loads(pipe.recv_bytes())
    sandbox.turn_on()
    in_shell.set(True)
    in_quiet_call.set(True)
    try:
        _warm_up(db := Database(location))
    except (FcdbError, OSError) as error:
        return pipe.send_bytes(json.dumps({"error": str(error)}).encode())
    channel = Channel(pipe)
    progress_listener.set(
        lambda label, done, total: channel.send(step=label, share=done / (total or 1))
    )
    script = TEMPLATES.get_template("explorer.js").render()
    page = TEMPLATES.get_template("shell.html").render(
        token=token, database=str(db.path), script=script
    )
    channel.send(page=page, script=script, views=[*VIEWS])
    while True:
        _serve(db, token, channel)


if __name__ == "__main__":
    main()
