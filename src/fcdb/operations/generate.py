"""Letting a model write, and capturing its activations as it does."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import UsageError, flag
from fcdb.ingest.options import IngestOptions
from fcdb.model.options import Decoding, unescape
from fcdb.operation import Flag, command, operation
from fcdb.operations.ingest import Model, Queries
from fcdb.parameters import ColumnMap, Count, Tokenizer
from fcdb.printing import print_text
from fcdb.validation import Between, short_list

if TYPE_CHECKING:
    from fcdb.handles import DatabaseHandle

MAX_NEW_TOKENS = 16
MAX_SAMPLES = 10_000
MAX_STOP_STRINGS, MAX_STOP_CHARACTERS = 64, 1000


def _stop_strings(option: str, value: Any) -> tuple[str, ...]:
    is_listed = isinstance(value, list | tuple | set)
    stops = short_list(option, value, MAX_STOP_STRINGS) if is_listed else [value]
    if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops):
        raise UsageError(
            f"{flag(option)} takes a text or a list of texts, each of 1 to "
            f"{MAX_STOP_CHARACTERS:,} characters, not {value!r:.80}."
        )
    return tuple(dict.fromkeys(stops))


StopStrings = Annotated[
    str | Sequence[str] | None,
    _stop_strings,
    Flag(kind=list[str], metavar="TEXT", parse=lambda stops: list(map(unescape, stops))),
]


@operation(options=IngestOptions)
def generate(
    db: "DatabaseHandle",
    model: Model,
    queries: Queries = None,
    *,
    tokenizer: Tokenizer = None,
    map: ColumnMap = None,
    max_new_tokens: Count = MAX_NEW_TOKENS,
    samples: Annotated[int | None, Between(1, MAX_SAMPLES)] = None,
    temperature: float | None = None,
    top_p: float = 1.0,
    top_k: Count | None = None,
    stop: StopStrings = None,
    with_greedy: bool = False,
    ask_options: bool = False,
    forced: Annotated[str | None, Flag(metavar="EXP")] = None,
    quiet: bool = False,
    **options: Any,
) -> Any:
    r"""Let the model continue each prompt, and capture its activations as it writes.

    Each response is a run: `text` takes the likeliest token at every step, and `sample_0`,
    `sample_1` and so on are sampled. Its tokens have the span `generated`. The table `responses`
    has its text, log-probability and grade, and `predictions` those of every token.

    Parameters
    ----------
    max_new_tokens
        The largest number of tokens in a response.
    samples
        The number of responses to sample for each prompt. By default, there is one greedy response,
        or one sample if another option of sampling is given.
    temperature
        What the logits are divided by before sampling. The default is 1, and 0 is greedy.
    top_p
        Sample only among the fewest tokens that together have this probability.
    top_k
        Sample only among this many of the likeliest tokens. It applies before `top_p`.
    stop
        A text that ends a response, or several. In a shell, repeat the option, and write \n for a
        newline.
    with_greedy
        Generate the greedy response too, beside the samples.
    ask_options
        For prompts with two answers, name both in the prompt, and ask the model to choose one.
    forced
        For prompts with two answers, the experiment of forced answers whose probe is tested. The
        default is to ingest one, named NAME-forced.

    Returns
    -------
    The experiment. It also has `counts` of its responses, and for prompts with two answers the
    `transfer` rows.

    Notes
    -----
    The checkpoint's own settings for generation are ignored, except for its stop tokens. A stop
    token is stored, and so is the token that completes a stop string, but the response's text ends
    before them. The stored tokens are the generated ones, and are not tokenised again.

    A sample depends only on `seed`, its query's id and its number, apart from rounding. Responses
    are committed a batch at a time. The same call again generates only what is missing, so it
    resumes, adds new rows, and with a larger `samples` adds samples. The other options must match.

    A prompt is computed and stored once for all its responses, and the stored states are those of
    the passes that generated them. Attention weights take a second pass. So do the states of a
    model that the tree runner cannot run, which also computes its prompt for each response.

    Rows with a column `answer` or `answers`, or one given as `map={"answer": COLUMN}`, are open
    questions. A cell holds one accepted answer or a list. A response is `correct` if it contains
    one as whole words, ignoring case, punctuation and articles. Otherwise, if it is empty or
    declines to answer, it is a refusal, and `correct` is NULL. `annotate` can replace any grade.

    A model with a chat template gets each plain prompt as a user's turn, followed by the generation
    prompt, so a reasoning model reasons. `template="raw"` continues the bare text.

    For prompts with a right and a wrong answer, the greedy response is labelled by the answer that
    it gives, and a probe from the forced answers is tested on it. With `stop` or any option of
    sampling, they are open questions instead.

    Examples
    --------
    >>> exp = db.generate("gpt2", ["The capital of France is"], samples=8)  # doctest: +SKIP
    >>> exp.sql("SELECT run, response, mean_logprob FROM responses")  # doctest: +SKIP
    """
    from fcdb import generation
    from fcdb.queries.readers import load_prompts

    if temperature is not None and not 0 <= temperature < math.inf:
        raise UsageError(f"`--temperature` must be a number, 0 or more, not {temperature}.")
    if not 0 < top_p <= 1:
        raise UsageError(f"`--top-p` must be more than 0 and at most 1, not {top_p}.")
    if samples is None and temperature != 0 and (temperature or top_p < 1 or top_k):
        samples = 1
    temperature = 1.0 if temperature is None else temperature
    stops, seed = tuple(stop or ()), options.get("seed", 0)
    request = generation.GenerationRequest(
        load_prompts(queries, map),
        Decoding(max_new_tokens, temperature, top_p, top_k, stops, seed),
        generation.run_names(samples, with_greedy=with_greedy),
        ask_options,
        forced,
        quiet,
    )
    return generation.generate(db, model, tokenizer, request, options)


@command(generate, "generate", without=["max_tokens", "join", "control", "predictions"])
def _generate(db: "DatabaseHandle", call: Callable[..., Any]) -> None:
    print_text(str(call(db)))
