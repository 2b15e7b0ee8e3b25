"""The pages of the docs, and running their examples."""

from pathlib import Path

from run_examples import BLOCK, run_block

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {"README": ROOT / "README.md"} | {
    path.relative_to(DOCS).with_suffix("").as_posix(): path for path in sorted(DOCS.rglob("*.md"))
}


def blocks(page, languages):
    """Return (language, title, code) for a page's blocks in these languages, as in "python|sh"."""
    found = BLOCK.findall(PAGES[page].read_text())
    return [block for block in found if block[0] in languages.split("|")]


def follow_page(cli, page):
    """Follow a page from the top. Returns its Python names, and `outputs` from its commands."""
    names = {"outputs": []}

    def run_command(arguments):
        status, out, err = cli(*arguments)
        assert status == 0 and out, (arguments, err)
        names["outputs"].append(out)

    for block in blocks(page, "python|sh|csv|text"):
        run_block(*block, names, run_command)
    return names
