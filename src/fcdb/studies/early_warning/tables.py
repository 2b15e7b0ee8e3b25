"""The early-warning study's result tables, and the names in them."""

from functools import partial

from fcdb.store.tables import Table

BEFORE, FIRST, WHOLE = "before", "first_token", "whole_answer"
MOMENTS = {BEFORE: "before the answer", FIRST: "at its first token", WHOLE: "over the whole answer"}

PROBE, FORCED_PROBE, LOGPROB = "probe", "forced_probe", "logprob"
QUESTION_WORDS, ANSWER_WORDS = "question_words", "answer_words"
ENTROPY, DISAGREEMENT = "entropy", "disagreement"
ALL_BASELINES, WITH_BEST, WITH_ALL = "all_baselines", "probe_and_best", "probe_and_all"
BASELINES = {
    QUESTION_WORDS: "the question's words",
    ANSWER_WORDS: "the answer's words and length",
    LOGPROB: "log-probability",
    ENTROPY: "entropy",
    DISAGREEMENT: "disagreement among samples",
}
DETECTORS = BASELINES | {
    ALL_BASELINES: "all baselines together",
    PROBE: "the probe",
    WITH_BEST: "the probe and the best baseline",
    WITH_ALL: "the probe and all baselines",
    FORCED_PROBE: "the forced-completion probe",
}

_table = partial(Table, made_by="fcdb analyze-warning")
SCORES = _table(
    "warning_scores", "query_id:text fold:int correct:bool detector:text moment:text score"
)
LAYERS = _table(
    "warning_layers", "detector:text moment:text fold:int layer:int depth auroc is_chosen:bool"
)
AUROCS = _table("warning_aurocs", "tested_on:text detector:text moment:text auroc low high p n:int")
DIFFERENCES = _table(
    "warning_differences",
    "tested_on:text detector:text moment:text baseline:text difference low high p",
)
ABSTENTION = _table("warning_abstention", "detector:text moment:text share_answered accuracy n:int")
FINDINGS = _table(
    "warning_findings",
    "ordinal:int finding:text moment:text verdict:text estimate low high p text:text",
)
TABLES = (SCORES, LAYERS, AUROCS, DIFFERENCES, ABSTENTION, FINDINGS)
