"""The paper's measures, as functions of labelled arrays. `fcdb.analysis` exports them."""
