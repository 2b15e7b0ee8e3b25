"""Returning to the model that an experiment was captured from."""

from os import PathLike

from fcdb.errors import ModelError, SettingsMismatchError
from fcdb.model.loaded_model import LoadedModel
from fcdb.model.source import ModelSource, SavedModel
from fcdb.patching.options import ModelOptions
from fcdb.store.folder import ExperimentFolder
from fcdb.store.model_record import model_location


def recorded_source(folder: ExperimentFolder, options: ModelOptions) -> ModelSource:
    """Return the recorded model, unless the options give a loaded one or its new folder."""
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
            raise ModelError(f"{error}\nIf the model has moved, give it with --model.") from error
    else:
        source = LoadedModel(model, tokenizer)
    source.recognise(recorded)
    # Revisions of different kinds cannot be compared. What the model computes decides then.
    if source.revision_kind == kind and source.revision != recorded:
        raise SettingsMismatchError(
            f"The experiment was captured from revision {recorded}, but {source.name} is now "
            f"{source.revision}. Give the first with --model, or ingest this under a new --name."
        )
    return source
