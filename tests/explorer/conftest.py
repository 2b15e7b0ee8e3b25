import shutil

import browsing
import pytest
import tiny

import fcdb


@pytest.fixture(scope="session")
def _explored(tmp_path_factory, llama_folder):
    """One database for all tests. Those that change it add an experiment, and remove it again."""
    folder = tmp_path_factory.mktemp("explored")
    db = fcdb.open(folder / "it's a db")
    browsing.texts_with_results(db, llama_folder, folder)
    db.ingest(llama_folder, tiny.RUNNABLE, name="pairs", template="raw", quiet=True)
    with db.explore() as explorer:
        yield db, explorer


@pytest.fixture
def db(_explored):
    yield _explored[0]
    for name in set(_explored[0].experiments) - {"texts", "pairs"}:
        shutil.rmtree(_explored[0].path / name)


@pytest.fixture
def explorer(_explored):
    return _explored[1]


@pytest.fixture
def new_tab(browser):
    """Open a tab, and fail the test on any script error, dialog or request to another host."""
    faults, pages = [], []

    def new(explorer, hands="mouse", width=1440):
        page = browser.new_page(viewport={"width": width, "height": 900})
        own = explorer.url.rpartition("/")[0]
        page.on("request", lambda r: r.url.startswith((own, "data:")) or faults.append(r.url))
        page.on("console", lambda note: note.type != "error" or faults.append(note.text))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        pages.append(page)
        return browsing.Tab(page, explorer, hands)

    yield new
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture
def tab(new_tab, explorer):
    return new_tab(explorer)
