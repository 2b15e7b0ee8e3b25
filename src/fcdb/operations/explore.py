"""Browsing a database in a web page."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from fcdb.operation import Doc, Flag, command, operation
from fcdb.terminal import Reporter
from fcdb.validation import Between

if TYPE_CHECKING:
    from fcdb.explorer.server import Explorer
    from fcdb.handles import DatabaseHandle, ExperimentHandle
    from fcdb.store.locations import Location

Port = Annotated[
    int | None,
    Between(0, 65535),
    Doc("The port to listen on, at 127.0.0.1. The default is any that is free."),
]


def _explorer(
    location: "Location", port: int | None, view: str = "", **arguments: str
) -> "Explorer":
    from fcdb.explorer.server import Explorer, server_of

    server = server_of(str(location), port)
    return Explorer(server, server.address(view, **arguments))


@operation()
def explore(exp: "ExperimentHandle", *, port: Port = None) -> "Explorer":
    """Start the explorer, a web page on which to browse the database, at this experiment's texts.

    Returns
    -------
    An object that a notebook shows as the page. Its `url` is the page's address, and its `stop()`
    ends the server, as leaving a `with` block does. Otherwise the server runs until Python exits.

    Notes
    -----
    It needs no model and changes nothing in the database. The address holds a secret token, and
    anyone on this machine who has it can read the whole database. A notebook's saved output holds
    the address too, but the token is valid only until the server stops.

    If the notebook runs on another machine, give a `port` and forward it, as with
    `ssh -L 8321:127.0.0.1:8321`.

    Examples
    --------
    >>> exp.explore()  # doctest: +SKIP
    """
    return _explorer(exp.path.parent, port, "texts", experiment=exp.name)


@operation(name="explore")
def explore_database(db: "DatabaseHandle", *, port: Port = None) -> "Explorer":
    """Start the explorer at its overview of the experiments. The rest is as in `exp.explore`."""
    return _explorer(db.path, port)


@command(None, "explore")
def _explore(
    location: "Location",
    port: Port = None,
    browser: Annotated[bool, Flag("--browser/--no-browser"), Doc("Open it in a browser.")] = True,
) -> None:
    """Browse the database in a web page, whose address is printed. Ctrl-C stops it."""
    import webbrowser
    from threading import Event

    Reporter().say(f"Starting the explorer of {location}. Press Ctrl-C to stop it.")
    with suppress(KeyboardInterrupt), _explorer(location, port) as explorer:
        print(explorer.url, flush=True)
        if browser:
            webbrowser.open(explorer.server.single_use(explorer.url))
        Event().wait()
