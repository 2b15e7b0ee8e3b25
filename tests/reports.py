"""Reading a report's page, and making one without the cost of saving its figures."""

import html
import json
import re

import tiny
from matplotlib.figure import Figure

from fcdb.report.markup import Drawing


def draw_without_saving(chart, name, dpi=None):
    chart.draw(Figure().subplots())
    return Drawing("<svg></svg>", b"")


def page_text(page, start="<body>", stop="<script"):
    """The words of the page between two pieces of its source, outside its figures."""
    source = page.read_text().partition(start)[2].partition(stop)[0]
    source = re.sub(r"</(t[hd]|li|p|h\d)>", " ", source)
    return " ".join(html.unescape(re.sub(r"(?s)<svg.*?</svg>|<[^>]*>", "", source)).split())


def first_screen(page):
    return page_text(page, stop="</header>")


def section_names(page):
    return re.findall(r'<section id="(\w+)"', page.read_text())


def embedded(page, name):
    return json.loads(re.search(rf'id="{name}">(.*?)</script>', page.read_text(), re.DOTALL)[1])


def contrast_pairs(lengths):
    """Pairs with a contrast prompt. Each has a stem of this many words, and its own two answers."""
    vocabulary = tiny.make_tokenizer().get_vocab()
    words = iter(sorted(token[1:] for token in vocabulary if re.fullmatch("▁[a-z]{3,}", token)))
    pairs = []
    for length in lengths:
        stem = " ".join(["It", *(next(words) for _ in range(length))])
        pairs.append(
            dict(prompt=f"{stem} the", contrast_prompt=f"{stem} a")
            | dict(correct=next(words), incorrect=next(words))
        )
    return pairs
