"""The columns of the result tables of multiple choice."""

from fcdb.store.tables import schema

CHOICE_SCHEMAS = {
    "choices": schema(
        "query_id:text choice:int text:text logprob n_tokens:int is_answer:bool is_chosen:bool"
    ),
    "choice_accuracy": schema("rule:text n:int accuracy low high chance"),
}
