"""A study turns rows into queries, and declares its readouts and its result tables."""

from fcdb.studies.forced_completion.study import ForcedCompletion, Generated, Pairs, Statements
from fcdb.studies.study import Study, study_named, table
from fcdb.studies.texts import Texts

BUILT_IN: dict[str, type[Study]] = {s.name: s for s in (Pairs, Statements, Generated, Texts)}

__all__ = ["BUILT_IN", "ForcedCompletion", "Study", "study_named", "table"]
