"""Loading the model that an experiment was captured from, and checking that it is the same."""

from collections.abc import Iterator
from contextlib import contextmanager

from fcdb.model.gradients import outside_inference_mode
from fcdb.model.identity import open_same_model, recorded_source, require_same_source
from fcdb.model.options import device_for
from fcdb.model.source import ModelSource
from fcdb.model.torch_backend import TorchBackend
from fcdb.patching.options import ModelOptions
from fcdb.store.folder import ExperimentFolder


@contextmanager
def reopened(
    folder: ExperimentFolder, options: ModelOptions, source: ModelSource | None = None
) -> Iterator[TorchBackend]:
    """Load an experiment's model, check that it is the captured one, and yield a backend for it.

    The model is `source` if given, or else `options.model`, or else the one that was recorded.
    """
    source = source or source_for(folder, options)
    device = device_for(options.device, options.device_map)
    with outside_inference_mode(), open_same_model(folder, source, device) as anatomy:
        yield TorchBackend(anatomy, folder.manifest.settings.dtype)


def require_same_model(folder: ExperimentFolder, options: ModelOptions) -> None:
    """Raise if `options.model` is given and is not the model that the experiment was captured from.

    Use this when every result is stored already, so that the model would not otherwise be checked.
    """
    device = device_for(options.device, options.device_map)
    if options.model is not None:
        require_same_source(folder, source_for(folder, options), device)


def source_for(folder: ExperimentFolder, options: ModelOptions) -> ModelSource:
    """Return the `ModelSource` of `options.model`, or by default of the experiment's own model."""
    return recorded_source(folder, options.model, options.tokenizer, options.trust_remote_code)
