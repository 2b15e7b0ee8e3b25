"""The pages of the docs, and running their examples."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {"README": ROOT / "README.md"} | {
    path.relative_to(DOCS).with_suffix("").as_posix(): path for path in sorted(DOCS.rglob("*.md"))
}


def blocks(page, languages):
    """Return (language, title, code) for a page's blocks in these languages, in order."""
    pattern = rf'^```({languages})(?: title="(.*?)")?\n(.*?)^```'
    return re.findall(pattern, PAGES[page].read_text(), re.M | re.S)


def commands(script):
    """Return the arguments of each `fcdb` command. Quotes and backslashes can continue a line."""
    found = re.findall(r'^fcdb ((?:"[^"]*"|\\\n|.)*)', script, re.M)
    return [shlex.split(command.replace("\\\n", ""), comments=True) for command in found]


def follow_page(cli, page):
    """Follow a page from the top. Returns its Python names, and `outputs` from its commands."""
    names = {"outputs": []}
    for language, title, code in blocks(page, "python|sh|csv|text"):
        if title:
            Path(title).write_text(code)
        elif language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "sh":
            for arguments in commands(code):
                status, out, err = cli(*arguments)
                assert status == 0 and out, (arguments, err)
                names["outputs"].append(out)
    return names
