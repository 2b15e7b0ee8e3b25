"""One request for a view: its arguments, its links, and the panels that it sends."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import duckdb
import pandas as pd
from markupsafe import Markup, escape

import fcdb
from fcdb.analysis.token_search import CLOSING, OPENING
from fcdb.database import Database, Experiment
from fcdb.display import highlighted
from fcdb.errors import FcdbError, NotFoundError, UsageError, spelled
from fcdb.explorer.script import Recorded, Script
from fcdb.report.exports import number
from fcdb.report.markup import environment
from fcdb.report.query_cells import cell_text
from fcdb.terminal import printable

Option = TypeVar("Option")
MAX_DIGITS = 9


def _marked(context: str) -> Markup:
    """Convert a token's context, as `exp.top` gives it, to HTML in which the token stands out."""
    # A token of no characters would leave nothing to see.
    shown = printable(context).replace(OPENING + CLOSING, f"{OPENING} {CLOSING}")
    return Markup(highlighted(str(escape(shown))))


def _number(value: Any, form: str = ".4g") -> str:
    return number(value, form)


TEMPLATES = environment(Path(__file__).parent / "templates")
TEMPLATES.filters |= {
    "printable": printable,
    "marked": _marked,
    "number": _number,
    "cell": cell_text,
}


class Page:
    """One request for a view. It gives the arguments, records API calls and sends the panels."""

    def __init__(
        self,
        db: Database,
        view: str,
        arguments: Mapping[str, list[str]],
        token: str,
        send: Callable[..., None],
    ) -> None:
        self.db, self.view, self._token, self._send = db, view, token, send
        self._arguments = {name: given for name, given in arguments.items() if name != "token"}
        self.script = Script()
        opening = self.script.module(fcdb, "fcdb")
        self.script.keep("db", Recorded(db, f"{opening}.open({str(db.path)!r})"))
        self._warnings: list[warnings.WarningMessage] = []
        self._shown_warnings: set[str] = set()

    # Arguments

    def text(self, name: str) -> str | None:
        return next(iter(self.texts(name)), None) or None

    def texts(self, name: str) -> list[str]:
        return self._arguments.get(name, [])

    def number(self, name: str) -> int | None:
        if (text := self.text(name)) is None:
            return None
        if not (text.isdecimal() and len(text) <= MAX_DIGITS):
            raise UsageError(f"The {name} must be a whole number from 0, not {text!r:.40}.")
        return int(text)

    def choice(self, name: str, options: Collection[Option], default: Option) -> Option:
        """Return the option that an argument names, or else `default`, with a warning if need be.

        An unknown option is not an error, because changing one menu can invalidate another. For
        example, a newly chosen probe may lack the layer that was shown.
        """
        by_text, asked = {str(option): option for option in options}, self.text(name)
        if asked is not None and asked not in by_text:
            warnings.warn(
                f"There is no {name} {asked!r:.80} here, so this shows another.", stacklevel=2
            )
        return by_text.get(asked or "", default)

    @cached_property
    def exp(self) -> Experiment:
        """The experiment that the address names, or else the first. The script calls it `exp`."""
        if not (names := self.db.experiments):
            raise NotFoundError(
                f"There are no experiments in {self.db.path}. `fcdb ingest --model MODEL --queries "
                "FILE` makes one, and `fcdb explore --db PATH` opens another database."
            )
        found: Experiment = self.script.keep(
            "exp", self.script["db"][self.text("experiment") or names[0]]
        )
        return found

    @property
    def calls(self) -> Recorded:
        """The experiment, for calls that the script records."""
        return Recorded(self.exp, "exp")

    def sql(self, name: str, statement: str) -> pd.DataFrame:
        """Run SQL on the experiment's tables, and keep its rows in the script as `name`."""
        return self.script.keep(name, self.calls.sql(statement).df())

    # Output

    def link(self, view: str, **arguments: Any) -> str:
        """Return the address of a view. It is of this page's experiment unless it names another."""
        own = {"experiment": self.exp.name} if "exp" in vars(self) else {}
        given = {name: value for name, value in (own | arguments).items() if value is not None}
        return f"/{view}?{urlencode(given | {'token': self._token}, doseq=True)}"

    def here(self, **changes: Any) -> str:
        """Return this page's address, with some arguments changed, or removed by giving None."""
        return self.link(self.view, **self._arguments | changes)

    @cached_property
    def html(self) -> Any:
        """The macros in this view's template."""
        return TEMPLATES.get_template(f"{self.view or 'overview'}.html").make_module({"page": self})

    @contextmanager
    def panel(self, name: str, title: str = "") -> Iterator[Callable[[Markup], None]]:
        """Yield a function that adds HTML to a panel, which is sent when the block ends.

        An error that fcdb expects ends only the block. The panel then shows its message, which says
        what would supply the missing data, as it shows any warnings.
        """
        parts: list[Markup] = []
        notes: Sequence[str] = ()
        self._send(step=title)
        try:
            yield parts.append
        except (FcdbError, duckdb.Error, OSError) as error:
            notes = [str(error)]
        warned = dict.fromkeys(spelled(str(each.message)) for each in self._warnings)
        notes = [*(text for text in warned if text not in self._shown_warnings), *notes]
        self._shown_warnings.update(warned)
        if parts or notes:
            macros: Any = TEMPLATES.get_template("parts.html").make_module({"page": self})
            self._send(panel=str(macros.panel(name, title, parts, notes)))

    def show(self, view: Callable[["Page"], None]) -> None:
        """Run a view, and then send the Python that repeats its calls."""
        with warnings.catch_warnings(record=True) as self._warnings:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", UserWarning)
            with self.panel("problem"):
                view(self)
            with self.panel("python", "The same in Python") as add:
                add(Markup('<pre tabindex="0"><code>{}</code></pre>').format(str(self.script)))
