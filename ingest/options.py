"""The options of an ingest, shared by the API and the command line."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fcdb.errors import UsageError, flag
from fcdb.model.edits import EDIT_FLAG, Edit, edit_list
from fcdb.model.options import AUTO_TEMPLATE, Dtype, PromptOptions, device_for
from fcdb.operation import Flag
from fcdb.parameters import Count, Device, DeviceMap, Layers, Scheduler, Seed, TrustRemoteCode
from fcdb.store.sites import site_name
from fcdb.validation import Between

Attention = Literal["all", "readout", "none"]


@dataclass(frozen=True, kw_only=True)
class IngestOptions(PromptOptions):
    r"""The options of `ingest`, `plan` and `generate`.

    Parameters
    ----------
    name
        The experiment's name, of up to 100 letters, digits and `_.+-`. The default is made from the
        model's short name, any revision and the file's name.
    limit
        The number of queries to take from the start of the file. The default is all.
    sites
        The activations to store: any of resid, attn_out, mlp_out, mlp_act, head_out, mlp_in,
        resid_mid, q, k, v and router, or module:PATH for the output of a module in each block.
    tokens
        Which tokens' states to store: all, or readouts such as first, last, mean and answer.
    attention
        Store all attention weights, only the rows of the readout tokens, or none. The default is
        all for pairs and statements, and none for plain texts and chats. An encoder stores q and k
        in place of its weights, and none by default.
    store_dtype
        The precision on disk. float16 halves the size, and keeps about three digits. int8
        takes a quarter, with an error of about 1% in each vector.
    predictions
        Also fill the table `predictions`, with each token's log-probability, whichever layers are
        stored. Every block then runs. Stored queries that lack predictions get them too.
    edits
        Run the model under these edits: one or more of `fcdb.Edit`, or of texts such as
        'head_out 9 zero heads=6,9'. They become part of the experiment's model, so every later call
        applies them too. Their positions must count from the start. In a shell, repeat the option.
    max_tokens
        The number of tokens to keep from the start of each text. The default is all.
    bos
        Whether each text starts with the BOS token. auto follows the tokenizer, and those of GPT-2,
        Pythia and SmolLM2 add none. A template's own BOS is kept and never doubled. For an encoder,
        no leaves out its special tokens, such as [CLS] and [SEP].
    template
        raw, chat, or a text that holds {prompt} once. The default is chat for chats, a four-shot
        frame for builtin:constraints, and otherwise raw. In a shell, \n and \t are a newline and a
        tab, here and in `system` and `join`.
    join
        The text between a prompt and its answer. By default a chat template separates them, or
        else a space is added where one is needed.
    special_tokens
        Whether a special token's name in a query is read as that token or as text. If this is not
        set, a query that contains such a name is an error.
    system
        A system message, which goes in the model's chat template.
    prefix
        A file with a header, such as few-shot examples, to put before every query.
    template_args
        The chat template's own variables, as in '{"enable_thinking": false}'.
    control
        For pairs, also run the prompt followed by an unrelated token.
    seed
        The seed for drawing control tokens, multiple-choice questions' wrong answers, and samples.
    dtype
        The precision in which the model computes.
    revision
        A branch, tag or commit of the model on the Hugging Face hub.
    partition_tokens
        The number of tokens in one commit, for a new experiment. It can be at most 4,194,304. Up to
        three partitions are in memory at once. The default is 2,048, or up to 32,768 if little is
        stored for each token. A GPU gets 8,192 or more if those fit in 1 GiB.
    """

    name: str | None = None
    limit: Count | None = None
    sites: Annotated[str | Sequence[str], Flag(metavar="SITE,...")] = "resid"
    layers: Layers = None
    tokens: Annotated[str | Sequence[str], Flag(metavar="NAME,...")] = "all"
    attention: Attention | None = None
    store_dtype: Literal["float32", "float16", "int8"] = "float32"
    predictions: bool = False
    edits: Annotated[Sequence[Edit] | None, edit_list, EDIT_FLAG] = None
    max_tokens: Count | None = None
    control: bool = True
    seed: Seed = 0
    dtype: Dtype = "float32"
    device: Device = None
    device_map: DeviceMap = None
    revision: str | None = None
    trust_remote_code: TrustRemoteCode = False
    scheduler: Scheduler = None
    # A partition's results are held in memory until they are written.
    partition_tokens: Annotated[int | None, Between(1, 2**22)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for site in listed("sites", self.sites):
            site_name("sites", site)
        listed("tokens", self.tokens)
        device_for(self.device, self.device_map)
        if self.predictions and self.scheduler is not None:
            raise UsageError(
                "`--predictions` does not work with `--scheduler`. Leave out the scheduler, or "
                "store the last layer with `--layers -1` and then run `fcdb predictions`."
            )

    @property
    def capturing_device(self) -> str | None:
        """The device that computes the activations, on this machine or on a worker."""
        return device_for(self.device, self.device_map)

    @property
    def own_device(self) -> str | None:
        """The device for this process. It is the CPU if a cluster's workers do the capturing."""
        return self.capturing_device if self.scheduler is None else "cpu"


def options_for(keywords: Mapping[str, Any], template: str | None) -> IngestOptions:
    """Build IngestOptions from a call's keywords. `template` is the query set's default."""
    from fcdb.queries.files import read_prefix

    given = dict(keywords)
    if given.get("template") == AUTO_TEMPLATE:
        del given["template"]
    if given.get("prefix") is not None:
        given["prefix"] = read_prefix(given["prefix"])
    needs_chat = given.get("system") is not None or given.get("template_args")
    default = "chat" if needs_chat else template or IngestOptions.template
    given.setdefault("template", default)
    return IngestOptions(**given)


def listed(option: str, names: str | Sequence[str]) -> list[str]:
    """Return the distinct names in an option's value, a list or a comma-separated string."""
    parts = names.split(",") if isinstance(names, str) else names
    if not isinstance(parts, Iterable) or not (found := [str(part).strip() for part in parts]):
        raise UsageError(f"{flag(option)} needs at least one name, not {names!r}.")
    return list(dict.fromkeys(found))
