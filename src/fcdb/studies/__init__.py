"""Studies, which turn rows of data into queries, and declare readouts and result tables."""

from fcdb.studies.forced_completion.choices import MultipleChoice
from fcdb.studies.forced_completion.study import ForcedCompletion, Generated, Pairs, Statements
from fcdb.studies.study import Study, study_named, table
from fcdb.studies.texts import Chats, Continuations, Texts

BUILT_IN: dict[str, type[Study]] = {
    study.name: study
    for study in (Pairs, MultipleChoice, Statements, Generated, Texts, Chats, Continuations)
}

__all__ = ["BUILT_IN", "ForcedCompletion", "Study", "study_named", "table"]
