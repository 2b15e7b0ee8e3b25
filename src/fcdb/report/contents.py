"""The report's sections in order, and which of them an experiment gets."""

from fcdb.report.parts import Section
from fcdb.report.results import Results
from fcdb.report.sections import (
    attention,
    capture,
    categories,
    choices,
    commitment,
    generation,
    geometry,
    knowledge,
    known,
    own_tables,
    patching,
    probes,
    rejection,
    scale,
    transfer,
)

SECTIONS = (
    choices.SECTION,
    knowledge.SECTION,
    rejection.SECTION,
    probes.SECTION,
    transfer.SECTION,
    transfer.ACROSS_SECTION,
    generation.SECTION,
    attention.SECTION,
    patching.SECTION,
    geometry.SECTION,
    commitment.SECTION,
    categories.SECTION,
    known.SECTION,
    scale.SECTION,
    capture.SECTION,
    own_tables.SECTION,
)
CLAIMS = {claim.finding: (section, claim) for section in SECTIONS for claim in section.claims}


def sections_of(results: Results) -> list[Section]:
    """Return those that its study declares, and that what it stores can support.

    If some of them need states that were not stored, it is told what was.
    """
    declared = [section for section in SECTIONS if section.name in results.study.report_sections]
    if not results.folder.manifest.has_every_state:
        possible = {section.name for section in declared if not section.needs_every_state}
        declared = [s for s in SECTIONS if s.name in possible or s is capture.SECTION]
    return [s for s in declared if s.shown_with is None or results.has(s.shown_with)]
