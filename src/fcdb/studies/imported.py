"""The study of an experiment whose activations were imported."""

from fcdb.store.origin import IMPORTED
from fcdb.studies.study import Study


class Imported(Study):
    """Activations that another tool computed. It has no runs to tokenise and no result tables."""

    name = IMPORTED
    row_noun = "queries"
