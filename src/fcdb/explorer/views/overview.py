"""The experiments, with what each stores and the state of its results."""

from fcdb.explorer.directions import FEATURE, families_of
from fcdb.explorer.page import Page
from fcdb.report.result_sections import KINDS
from fcdb.report.sections import site_phrase, stored_captures, stored_tokens
from fcdb.store.manifest import describe_layers
from fcdb.store.staleness import renewal_commands
from fcdb.store.tables import TABLES
from fcdb.terminal import human_size


def show(page: Page) -> None:
    if page.text("experiment") or not page.db.experiments:
        names = [page.exp.name]  # This says what to do if there is none.
    else:
        names = page.db.experiments
    with page.panel("heading") as add:
        add(page.html.heading(len(names), len(page.db.experiments)))
    for place, name in enumerate(names):
        with page.panel(f"experiment-{place}", name) as add:
            exp = page.db[name]
            info = page.script.keep("info", page.script["db"][name].info())
            manifest, states = exp.manifest, info["results"]
            stored = [
                (
                    f"{site_phrase(capture.site)} ({capture.site})",
                    describe_layers(capture.layers),
                    stored_tokens(manifest, capture),
                    manifest.dtype_of(capture),
                )
                for capture in stored_captures(manifest)
            ]
            outdated = [table for table, state in states.items() if state != "current"]
            advice = renewal_commands(exp.folder, outdated) if outdated else None
            mains = (kind.tables[0] for kind in KINDS if kind.tables)
            makers = (TABLES[table] for table in mains if table not in states)
            missing = [table.made_by for table in makers if table.made_by != "fcdb ingest"]
            saes = {k: f.name for k, f in families_of(exp).items() if f.group == FEATURE}
            add(
                page.html.experiment(info, human_size(info["bytes"]), stored, advice, missing, saes)
            )
