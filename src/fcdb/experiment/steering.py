"""Steering, which returns to the model."""

from typing import TYPE_CHECKING, Any, Unpack

from fcdb.errors import UsageError
from fcdb.experiment.core import Core
from fcdb.frames import PrintableFrame
from fcdb.keywords import checked_options, checks_keywords
from fcdb.patching.steering_options import Scales, SteerKeywords, SteerOptions
from fcdb.store.captures import Layers
from fcdb.store.layer_choice import layer_parts, picked_layers
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.analysis.directions import Direction


@checks_keywords
class Steering(Core):
    def steer(
        self,
        direction: "Direction",
        layer: "Layers | None" = None,
        scale: Scales = 1,
        *,
        generate: int = 0,
        where: str | None = None,
        model: Any = None,
        tokenizer: Any = None,
        quiet: bool = False,
        **options: Unpack[SteerKeywords],
    ) -> "pd.DataFrame":
        """Run the queries with `h + scale * direction` in place of h, and return the effects.

        `direction` is an array, a file, "probe:NAME", "mean_difference:COLUMN" or "feature:SAE:N",
        and is not normalised. Scale 0 and a random direction of equal length always run too. With
        `generate`, the model writes up to so many tokens under the edit.

        The rows go to the table `steering` and the edit to `steers`, and stored rows are not
        computed again. This loads the recorded model, unless `model` gives a loaded one or its new
        folder. The options are those of `fcdb steer`.
        """
        checked = checked_options(SteerOptions, {"scale": scale, "generate": generate, **options})
        query_ids = self._query_ids(where)
        layers = self._steered_layers(direction, layer, checked.site)
        from fcdb.patching.steering import run_steering

        given, reporter = (model, tokenizer), Reporter(quiet)
        attrs = self._warn_if_unfinished()
        effects = run_steering(self._folder, query_ids, direction, layers, given, checked, reporter)
        return PrintableFrame.of(effects, attrs)

    def _steered_layers(
        self, direction: "Direction", layer: "Layers | None", site: str
    ) -> list[int]:
        from fcdb.analysis.features.directions import find_feature, names_feature

        manifest = self.manifest
        if layer is None and names_feature(direction):
            layer = find_feature(self._folder, direction)[0]["output_layer"]
        if layer is not None:
            layers = picked_layers(layer_parts(layer, [site], manifest.shape), site, manifest.shape)
        else:
            layers = {n for c in manifest.captures if c.site == site for n in c.layers}
        if not layers or (layer is None and len(layers) > 1):
            raise UsageError("Say where to steer, as in --layer 8. It need not be a stored layer.")
        return sorted(layers)
