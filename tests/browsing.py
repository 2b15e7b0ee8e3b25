"""A small database with hostile text and every kind of result, and a browser tab to look at it."""

import html
import json
import re
from http.client import HTTPConnection
from urllib.parse import parse_qs, urlencode, urlsplit

import numpy as np
import saes
from playwright.sync_api import expect

import fcdb

HOSTILE = "</script><img src=x onerror=alert(1)> {{ 7*7 }} '\"; DROP TABLE queries; --\x1b[2J"
HOSTILE_ID = "<b id=x>&a=1#'\"?/é"
HOSTILE_COLUMN = '<i>"kind"'
WORDS = ["dose", "loan", "car", "rate", "law", "risk", "price", "court", "drug", "bank"]


def rows(n=40):
    rng = np.random.default_rng(0)
    found = [
        {
            "id": f"t{number}",
            "text": " ".join(["The", *rng.choice(WORDS, 3 + number % 5), WORDS[number % 2]]),
            # The last word shows the topic, except in every seventh row.
            "topic": ["<u>health</u>", "money"][(number + (number % 7 == 0)) % 2],
            HOSTILE_COLUMN: "abc"[number % 3],
            "weight": float(rng.normal()),
        }
        for number in range(n)
    ]
    found[1] |= {"id": HOSTILE_ID, "text": f"The {HOSTILE} loan"}
    return found


def texts_with_results(db, model_folder, scratch):
    """Ingest the experiment `texts`, and store its probes and an SAE's features."""
    sites = "resid,attn_out,mlp_out,mlp_act,head_out,q,k"
    exp = db.ingest(model_folder, rows(), name="texts", sites=sites, quiet=True)
    quick = {"permutations": 19, "quiet": True}
    exp.probe("topic", baseline="weight", **quick)
    exp.probe(HOSTILE_COLUMN, name="kind", layers=[1, 2], readout="mean", **quick)
    exp.probe("weight", layers=2, **quick)
    exp.encode(saes.saelens(scratch / "sae"), name="tiny", centre=False, force=True, quiet=True)
    return exp


class Tab:
    """A browser tab on an explorer, which a test works by `mouse` or by `keyboard` alone."""

    def __init__(self, page, explorer, hands="mouse"):
        self.page, self.explorer, self.hands = page, explorer, hands

    def open(self, view="", **arguments):
        root, _, token = self.explorer.url.partition("token=")
        query = urlencode(arguments | {"token": token}, doseq=True)
        self.page.goto(f"http://{urlsplit(root).netloc}/{view}?{query}")
        return self.settled()

    def settled(self):
        """Wait for the view's end, and check that nothing is wider than the window."""
        self.page.wait_for_function(
            "() => document.querySelector('main').ariaBusy === 'false'", timeout=60_000
        )
        width = self.page.viewport_size["width"]
        assert self.page.evaluate("document.documentElement.scrollWidth") <= width
        assert self.page.locator("main :is(img, script, u, i, b#x)").count() == 0
        return self

    @property
    def arguments(self):
        return {k: v[0] for k, v in parse_qs(urlsplit(self.page.url).query).items()}

    def reach(self, selector):
        """Move the focus to an element with Tab, and with the arrow keys within its group."""
        target = self.page.locator(selector).first
        for _ in range(600):
            key = target.evaluate("""target => {
                const active = document.activeElement, group = target.closest("[data-arrows]");
                const isAhead = active.compareDocumentPosition(target) & 4;
                if (active === target) return null;
                if (group?.contains(active)) return isAhead ? "ArrowRight" : "ArrowLeft";
                return isAhead ? "Tab" : "Shift+Tab";
            }""")
            if key is None:
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"The keyboard cannot reach {selector}")

    def click(self, selector):
        if self.hands == "mouse":
            self.page.locator(selector).first.click()
        else:
            self.reach(selector)
            is_box = self.page.locator(selector).first.get_attribute("type") == "checkbox"
            self.page.keyboard.press("Space" if is_box else "Enter")
        return self.settled()

    def choose(self, name, value):
        menu = self.page.locator(f"#choose-{name}")
        if self.hands == "mouse":
            menu.select_option(str(value))
            return self.settled()
        self.reach(f"#choose-{name}")
        values = menu.locator("option").evaluate_all("all => all.map(each => each.value)")
        steps = values.index(str(value)) - values.index(menu.input_value())
        keys = ["ArrowDown" if steps > 0 else "ArrowUp"] * abs(steps)
        # One step changes a closed menu at once. For more, it is opened first.
        for key in keys if abs(steps) == 1 else ["Space", *keys, "Enter"]:
            self.page.keyboard.press(key)
        self.page.wait_for_url(lambda _: self.arguments.get(name, "") == str(value))
        self.settled()
        expect(menu).to_be_focused()
        return self

    def enter(self, name, text, key="Enter"):
        if self.hands == "mouse":
            self.page.fill(f"#choose-{name}", str(text))
            return self.click("#submit")
        self.reach(f"#choose-{name}")
        self.page.keyboard.press("Control+a")
        self.page.keyboard.press("Delete")
        self.page.keyboard.insert_text(str(text))
        self.page.keyboard.press(key)
        return self.settled()

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def column(self, panel, place):
        """The texts of a table's column, counted from 1."""
        return self.texts(f"#{panel} tbody tr > :nth-child({place})")

    def numbers(self, panel, place):
        return [float(text.replace(",", "")) for text in self.column(panel, place)]

    def titles(self, selector):
        """What follows the last colon in each element's tooltip."""
        titles = self.page.locator(selector).evaluate_all("all => all.map(each => each.title)")
        return [title.rpartition(": ")[2] for title in titles]

    def values(self, selector):
        return [np.nan if text == "no value" else float(text) for text in self.titles(selector)]

    @property
    def notes(self):
        return " ".join(self.page.locator(".warning:visible").all_inner_texts())

    def python(self):
        """Run the Python that the view shows, and return its variables."""
        variables = {}
        exec(self.page.text_content("#python code"), variables)
        assert isinstance(variables["db"], fcdb.Database)
        return variables


def get(url, path, host=None, **arguments):
    """Request a path of the explorer at `url`, with its token unless another is given."""
    address = urlsplit(url)
    arguments = {"token": parse_qs(address.query)["token"][0]} | arguments
    connection = HTTPConnection(address.netloc, timeout=100)
    headers = {"Host": host or address.netloc}
    connection.request("GET", f"{path}?{urlencode(arguments)}", headers=headers)
    return connection.getresponse()


def messages(url, view, **arguments):
    return [json.loads(line) for line in get(url, f"/panels/{view}", **arguments) if line.strip()]


def shown(url, view, **arguments):
    """The words of a view's results and errors, without its form or its Python."""
    parts = (
        each.get("error") or each.get("panel", "") for each in messages(url, view, **arguments)
    )
    kept = " ".join(part for part in parts if not re.search('id="(form|python)"', part))
    return html.unescape(re.sub("<[^>]*>", " ", kept))
