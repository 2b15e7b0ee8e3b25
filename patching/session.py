"""Loading the model that an experiment was captured from, and checking that it is the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

from fcdb.errors import ModelError, SettingsMismatchError
from fcdb.model.gradients import outside_inference_mode
from fcdb.model.identity import open_same_model, require_same_source
from fcdb.model.loaded_model import LoadedModel
from fcdb.model.options import device_for
from fcdb.model.source import ModelSource, SavedModel
from fcdb.model.torch_backend import TorchBackend
from fcdb.patching.options import ModelOptions
from fcdb.store.folder import ExperimentFolder
from fcdb.store.model_record import model_location


@contextmanager
def reopened(
    folder: ExperimentFolder, options: ModelOptions, source: ModelSource | None = None
) -> Iterator[TorchBackend]:
    """Load an experiment's model, check that it is the captured one, and yield a backend for it.

    The model is `source` if given, or else `options.model`, or else the one that was recorded.
    """
    source = source or recorded_source(folder, options)
    device = device_for(options.device, options.device_map)
    with outside_inference_mode(), open_same_model(folder, source, device) as anatomy:
        yield TorchBackend(anatomy, folder.manifest.settings.dtype)


def require_same_model(folder: ExperimentFolder, options: ModelOptions) -> None:
    """Raise if `options.model` is given and is not the model that the experiment was captured from.

    Use this when every result is stored already, so that the model would not otherwise be checked.
    """
    device = device_for(options.device, options.device_map)
    if options.model is not None:
        require_same_source(folder, recorded_source(folder, options), device)


def recorded_source(folder: ExperimentFolder, options: ModelOptions) -> ModelSource:
    """Return the `ModelSource` of `options.model`, or by default of the experiment's own model.

    Raises SettingsMismatchError if its revision differs from the recorded one. Revisions of
    different kinds, such as a hub commit and a hash of the weights, are not compared.
    """
    model, tokenizer, trust_remote_code = (
        options.model,
        options.tokenizer,
        options.trust_remote_code,
    )
    manifest = folder.manifest
    recorded, kind = manifest.settings.revision, manifest.settings.revision_kind
    source: ModelSource
    if model is None or isinstance(model, str | PathLike):
        commit = manifest.settings.hub_commit if model is None else None
        try:
            source = SavedModel(str(model or model_location(folder)), commit, trust_remote_code)
        except ModelError as error:
            raise ModelError(f"{error}\nIf the model has moved, give it with `--model`.") from error
    else:
        source = LoadedModel(model, tokenizer)
    source.recognise(recorded)
    # Revisions of different kinds cannot be compared. What the model computes decides then.
    if source.revision_kind == kind and source.revision != recorded:
        raise SettingsMismatchError(
            f"The experiment was captured from revision {recorded}, but {source.name} is now "
            f"{source.revision}. Give the first with `--model`, or ingest this under a new "
            "`--name`."
        )
    return source
