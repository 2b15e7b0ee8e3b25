"""The result tables of multiple choice."""

from fcdb.store.tables import Table

CHOICES = Table(
    "choices",
    "query_id:text choice:int text:text logprob n_tokens:int is_answer:bool is_chosen:bool",
    is_reserved=True,
)
CHOICE_ACCURACY = Table(
    "choice_accuracy", "rule:text n:int accuracy low high chance", is_reserved=True
)
