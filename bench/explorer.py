"""How soon each of the explorer's views appears in Chromium, and the memory that fcdb takes.

    python bench/explorer.py demo fcdb-data             # after `make demo`
    python bench/explorer.py million fcdb-bench-million

The second makes its store the first time: a million tokens of GPT-2, with one layer of the
residual stream and of the neurons, which take 15 GB. A time runs from the start of the browser's
navigation until the last panel, or the named one, is in the page. The first visit is the first of
its kind after `fcdb explore` has printed its address. Later visits choose other texts or units.
"""

import argparse
import atexit
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

import prose
import psutil
from playwright.sync_api import sync_playwright

import fcdb

GPT2, LAYER = "openai-community/gpt2", 2
# The page notes when each selector first matches, since polling from outside would add its delay.
WATCH = """
window.seen = {};
new MutationObserver(() => {
    for (const selector of ["main[aria-busy=false]", "#top"]) {
        if (document.querySelector(selector)) window.seen[selector] ??= performance.now() / 1000;
    }
}).observe(document, { subtree: true, childList: true, attributes: true });"""
WHOLE = "main[aria-busy=false]"


def demo_views(db):
    name = next(name for name in db if name.endswith("facts"))
    long_name = next(name for name in db if not name.endswith("facts"))
    own = {"experiment": name}
    return {
        "overview": (WHOLE, lambda n: ("", {})),
        "texts, searched": (WHOLE, lambda n: ("texts", own | {"search": "aeiou"[n % 5]})),
        "a fact": (WHOLE, lambda n: ("text", own | {"query": f"f{n + 1:03d}"})),
        "a fact, by a probe": (
            WHOLE,
            lambda n: ("text", own | {"query": f"f{n + 11:03d}", "colour": "probe:run"}),
        ),
        "a question in a chat template": (
            WHOLE,
            lambda n: ("text", {"experiment": long_name, "query": f"q{n + 1:03d}"}),
        ),
        "a direction": (WHOLE, lambda n: ("direction", own | {"layer": 10 + n})),
        "a probe": (WHOLE, lambda n: ("probe", own | {"layer": 10 + n})),
        "the map, with neighbours": (
            WHOLE,
            lambda n: ("map", own | {"layer": 10 + n, "query": "f001", "run": "correct"}),
        ),
        "SQL, 1,000 rows": (WHOLE, lambda n: ("sql", {"statement": f"FROM tokens OFFSET {n}"})),
    }


def million_views(db):
    if "million" not in db.experiments:
        from transformers import AutoTokenizer

        texts = prose.corpus(AutoTokenizer.from_pretrained(GPT2), 10**6)
        db.ingest(GPT2, texts, name="million", layers=LAYER, sites=["resid", "mlp_act"])
    ids = db["million"].sql("SELECT query_id FROM queries ORDER BY md5(query_id)").df()["query_id"]
    neuron = {"colour": "unit:mlp_act", "number": 7}
    return {
        "texts, searched": (WHOLE, lambda n: ("texts", {"search": f"{n}7."})),
        "a text": (WHOLE, lambda n: ("text", {"query": ids[n]})),
        "a text, by a neuron": (WHOLE, lambda n: ("text", neuron | {"query": ids[20 + n]})),
        "a neuron's top texts": ("#top", lambda n: ("direction", {"number": n})),
        "a neuron's whole view": (WHOLE, lambda n: ("direction", {"number": 20 + n})),
        "top texts of a unit of resid": (
            "#top",
            lambda n: ("direction", {"of": "unit:resid", "number": n}),
        ),
        "the map": (WHOLE, lambda n: ("map", {"readout": "last"})),
    }


def peak_bytes(server):
    """Add up the most resident memory that the server and each of its workers have held."""
    statuses = (Path(f"/proc/{each.pid}/status") for each in [server, *server.children()])
    return sum(1024 * int(re.search(r"VmHWM:\s*(\d+)", file.read_text())[1]) for file in statuses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=["demo", "million"])
    parser.add_argument("db")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    views = (demo_views if options.store == "demo" else million_views)(fcdb.open(options.db))
    command = [sys.executable, "-m", "fcdb", "explore", "--no-browser", "--db", options.db]
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        tab = browser.new_page(viewport={"width": 1440, "height": 900})
        tab.add_init_script(WATCH)
        started = time.perf_counter()
        server = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        atexit.register(server.terminate)
        root, _, token = server.stdout.readline().strip().partition("?")
        print(f"The address was printed after {time.perf_counter() - started:.1f} s.\n")
        print(f"{'':<32}{'first':>7}{'median':>8}{'slowest':>9}")
        for label, (selector, address) in views.items():
            seconds = []
            for n in range(1 + options.repeats):
                view, arguments = address(n)
                tab.goto(f"{root}{view}?{urlencode(arguments)}&{token}")
                tab.wait_for_function(f"() => window.seen[{WHOLE!r}]", polling=50, timeout=120_000)
                assert tab.is_hidden("#stopped") and not tab.locator("#problem").count(), tab.url
                seconds.append(tab.evaluate("selector => window.seen[selector]", selector))
            first, *later = seconds
            print(f"{label:<32}{first:7.2f}{median(later):8.2f}{max(later):9.2f} s")
        print(f"\nThe server and its workers held {peak_bytes(server) / 1e6:,.0f} MB at most.")


if __name__ == "__main__":
    main()
