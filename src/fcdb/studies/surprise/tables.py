"""The surprise study's result tables."""

from fcdb.store.tables import Table

WORDS = Table(
    "surprise_words",
    """query_id:text run:text word:text token_id:int is_true:bool logprob prompt_group:int
        family:int""",
)
SCORES = Table("surprise_scores", "query_id:text run:text layer:int depth control_cos probe_score")
PAIRS = Table(
    "surprise_pairs",
    "query_id:text true_run:text false_run:text logprob_gap cos_asymmetry probe_difference",
)
EFFECTS = Table(
    "surprise_effects", "measure:text contrast:text layer:int depth mean low high p n:int"
)
# The rows of the table `findings`.
KNOWLEDGE_FINDING = "answer_knowledge"
VERDICT_FINDINGS = {"control_cos": "falsehood_or_surprise", "probe_score": "probe_falsehood"}
