"""Short messages for the many ways in which loading a model fails."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from fcdb.errors import FcdbError, ModelError
from fcdb.ingest.hardware import is_out_of_memory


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
    if because(LocalEntryNotFoundError):
        return (
            f"{name!r} is not in the local cache, and the hub did not serve it. Check the name "
            "against `fcdb models` and your connection; a gated model also needs `hf auth login`."
        )
    if "trust_remote_code" in str(error):
        return f"{name} needs to run code of its own. If you trust it, pass --trust-remote-code."
    if any(map(is_out_of_memory, causes)):
        return f"{name} does not fit in the device's free memory. Free some, or change --device."
    reason = str(error).strip().partition("\n")[0][:300]
    return f"{name} cannot be loaded: {reason} Check that its files are complete."
