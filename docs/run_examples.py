"""Run pages' examples with real models, and write what they print and draw back into the pages.

    python docs/run_examples.py [--data FOLDER] PAGE.md ...

An `output` block gets what the block before it printed. A picture that a page shows is replaced by
the file of that name that the page's examples saved. The tests run these examples on tiny models.
"""

import argparse
import io
import re
import shlex
import shutil
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.M | re.S)


def commands(script):
    """Return the arguments of each `fcdb` command. Quotes and backslashes can continue a line."""
    found = re.findall(r'^fcdb ((?:"[^"]*"|\\\n|.)*)', script, re.M)
    return [shlex.split(command.replace("\\\n", ""), comments=True) for command in found]


def run_block(language, title, code, names, run_command):
    """Save a block that has a title as that file, and otherwise run it if it is Python or shell."""
    if title:
        Path(title).write_text(code)
    elif language == "python":
        exec(compile(code, "<example>", "exec"), names)
    elif language == "sh":
        for arguments in commands(code):
            run_command(arguments)


def run_fcdb(arguments):
    from fcdb.cli import main

    sys.argv = ["fcdb", *arguments]
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            raise


def refresh(page, data):
    """Run one page in an empty folder, which first gets the files of `data` that the page names."""
    text, names, printed = page.read_text(), {}, [""]

    def follow(block):
        language, title, code = block.groups()
        if language == "output":
            lines = [line.rstrip() for line in printed[-1].strip("\n").splitlines()]
            return "\n".join(["```output", *lines, "```"])
        with redirect_stdout(io.StringIO()) as stream:
            run_block(language, title, code, names, run_fcdb)
        printed.append(stream.getvalue().replace(str(Path.cwd()), "."))
        return block[0]

    with TemporaryDirectory() as folder, chdir(folder):
        for file in data:
            if f"`{file.name}`" in text:
                shutil.copy(file, file.name)
        page.write_text(BLOCK.sub(follow, text))
        for picture in map(Path, re.findall(r"!\[.*?\]\((.*?)\)", text)):
            if Path(picture.name).exists():
                shutil.copy(picture.name, page.parent / picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages", nargs="+", type=Path)
    parser.add_argument("--data", type=Path, help="A folder with the public data that pages name.")
    options = parser.parse_args()
    files = list(options.data.resolve().iterdir()) if options.data else []
    for path in options.pages:
        print(f"Running {path}", file=sys.stderr)
        refresh(path.resolve(), files)
