"""A contrast: the two runs that patching moves activations between, and how it is measured.

A study supplies its own, and a call can name any other two runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fcdb.validation import validated

MetricName = Literal["logit", "logit_diff", "logprob", "prob", "kl", "loss"]
# As a readout: the last token before a run's answer.
STEM = "stem"


@validated
@dataclass(frozen=True)
class Contrast:
    """Two runs of each query, between which activations are patched.

    Set it as a study's `contrast`, and `patch` and `circuit` use it by default.

    Parameters
    ----------
    source
        The run whose activations are copied, such as a clean prompt.
    target
        The run that receives them, such as a corrupted prompt.
    readout
        The token at which the logits are read: last, stem for the last token before the answer, or
        one of the study's readouts. The default is stem if both runs have answers after different
        texts, and otherwise last.
    metric
        What is measured there: logit_diff, logit, logprob, prob or kl. All but kl compare the first
        tokens of the source's and the target's answers. The default is logit_diff if those differ,
        logit if they are the same, and kl if there are none. It can also be loss, the mean negative
        log-probability of all the source's tokens up to the readout.
    tokens
        Two tokens, as texts or ids, to compare in place of the answers' first tokens.
    label
        A name for this contrast's patches. In the table `patching`, the column `variant` has it
        before SOURCE>TARGET. The option `name` of `patch` overrides it.
    """

    source: str
    target: str
    readout: str | None = None
    metric: MetricName | None = None
    tokens: Sequence[str | int] | None = field(default=None, kw_only=True, repr=False)
    label: str | None = field(default=None, kw_only=True, repr=False)

    @property
    def runs(self) -> tuple[str, str]:
        return self.source, self.target

    @property
    def metrics(self) -> tuple[str, ...]:
        """The metrics that an exact patch stores: `metric`, and with logit_diff also logit."""
        return ("logit", "logit_diff") if self.metric == "logit_diff" else (str(self.metric),)

    def variant(self, of_sweep: str) -> str:
        """Return a value for the column `variant`: `of_sweep`, the label, the runs and the tokens.

        `of_sweep` is a sweep's own detail, such as "width_3", and may be empty. A built-in study's
        own contrasts have the label "", and add nothing to it.
        """
        if self.label == "" and not self.tokens:
            return of_sweep
        tokens = ":".join(map(str, self.tokens or ()))
        return " ".join(filter(None, [of_sweep, self.label, ">".join(self.runs), tokens]))


def is_labelled(variant: str) -> bool:
    """Return whether a `variant` in the table `patching` names its runs, as SOURCE>TARGET."""
    return ">" in variant


@dataclass(frozen=True, eq=False)
class PatchSetup:
    """The queries to patch, the contrast for each kind of sweep, and the default sweeps.

    The contrasts' `readout` and `metric` are never None.
    """

    selection: Any
    """The stored queries. Their `TOKEN_COLUMNS` are the two tokens that metrics compare, or -1."""
    by_position: Contrast
    """The contrast for sweeps over every position. Ablations use its source run."""
    at_readout: Contrast
    """The contrast for sweeps that patch only the token at which the logits are read."""
    default_sweeps: Sequence[str] = ("contrast",)
    residual_readout: str | None = None
    """A later readout for the residual sweep, which is trivial at the first differing token."""
    probes: Callable[[], Any] = lambda: None
    """Returns the study's held-out probes for the direction sweep, or None."""
    if_no_target: str = "No selected query has both runs of the contrast. Check `--where`."
    """The error message for when no selected query has the target run of `by_position`."""

    def with_contrasts(self, **changes: Any) -> "PatchSetup":
        """Return a copy in which both contrasts have these values for their fields."""
        by_position, at_readout = (
            replace(contrast, **changes) for contrast in (self.by_position, self.at_readout)
        )
        return replace(self, by_position=by_position, at_readout=at_readout)


# By kind of experiment: the setups of the studies whose contrasts have no label. Their stored rows
# do not all name their runs.
UNLABELLED: dict[str, Callable[[Any], PatchSetup]] = {}
