"""A study turns rows into queries, and declares its readouts and its result tables."""

from fcdb.studies.continuations import Continuations
from fcdb.studies.forced_completion.choices import MultipleChoice
from fcdb.studies.forced_completion.study import ForcedCompletion, Generated, Pairs, Statements
from fcdb.studies.study import Study, study_named, table
from fcdb.studies.texts import Chats, Texts

BUILT_IN: dict[str, type[Study]] = {
    study.name: study
    for study in (Pairs, MultipleChoice, Statements, Generated, Texts, Chats, Continuations)
}

__all__ = ["BUILT_IN", "ForcedCompletion", "Study", "study_named", "table"]
