"""Short messages for the many ways in which loading a model fails."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from fcdb.errors import FcdbError, ModelError
from fcdb.model.memory import is_out_of_memory


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except FcdbError:
        raise
    except Exception as error:
        raise ModelError(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    causes = [error]
    while (cause := causes[-1].__cause__) is not None:
        causes.append(cause)

    def because(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if because(GatedRepoError):
        return (
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if because(RevisionNotFoundError):
        return f"{name} has no such revision. Check --revision."
    if because(RepositoryNotFoundError, HFValidationError):
        return (
            f"There is no model {name!r}: it is not an alias, a folder or a model on the hub. "
            "Check the name against `fcdb models`, or run `hf auth login` if it is private."
        )
    if any(isinstance(c, HfHubHTTPError) and c.response.status_code == 429 for c in causes):
        return (
            f"The hub is limiting this machine's requests (429), and {name} is not in the local "
            "cache. Wait a few minutes, or log in with `hf auth login` for a higher limit."
        )
    if because(LocalEntryNotFoundError):
        return (
            f"{name!r} is not in the local cache, and the hub did not serve it. Check the name "
            "against `fcdb models` and your connection; a gated model also needs `hf auth login`."
        )
    if "trust_remote_code" in str(error):
        return f"{name} needs to run code of its own. If you trust it, pass --trust-remote-code."
    if any(map(is_out_of_memory, causes)):
        return (
            f"{name} does not fit in the device's free memory. Free some, change --device, or use "
            "--device-map auto."
        )
    reason = str(error).strip().partition("\n")[0][:300]
    if because(ImportError):  # Each quantised format needs a package of its own.
        return f"{name} needs a package that is missing or too old. Install it: {reason}"
    return f"{name} cannot be loaded: {reason} Check that its files are complete."


def require_all_weights(name: str, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would "
            "be random. Use a checkpoint that was saved as a causal language model."
        )
    if mismatched := sorted(report["mismatched_keys"]):
        raise ModelError(
            f"The weight {mismatched[0][0]} of {name} has another shape than its config.json "
            "gives. Use the configuration that the weights were saved with."
        )
    if unused := sorted(report["unexpected_keys"]):
        message = f"{name} has {len(unused)} weights that are not used, such as {unused[0]}."
        warnings.warn(message, stacklevel=2)
