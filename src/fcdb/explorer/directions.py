"""The probes, features, neurons and other directions of an experiment, and their tokens' scores."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from fcdb.analysis.directions import find_feature, is_stored_direction, names_feature
from fcdb.database import Experiment
from fcdb.errors import UsageError
from fcdb.explorer.page import Page
from fcdb.explorer.script import Recorded
from fcdb.report.sections import state_captures
from fcdb.store.results import parts_of
from fcdb.store.sql_views import sql_text
from fcdb.store.staleness import require_current

PROBE, FEATURE, UNIT, TYPED = "Probes", "SAE features", "Neurons and units", "Other directions"
_TYPED_FORMS = "mean_difference:COLUMN=CLASS, or probe:NAME@EXPERIMENT"


class Family(NamedTuple):
    """One entry of the menu of directions, such as a probe, an SAE, or the units of a site."""

    group: str
    label: str
    site: str
    layers: Sequence[int]
    name: str = ""
    """The probe's name with any class, or the SAE's."""
    size: int = 0
    """The number of its features or units."""


def families_of(exp: Experiment) -> dict[str, Family]:
    """Return the menu of an experiment's directions, by the name that an address gives each."""
    return dict(_families(exp))


def _families(exp: Experiment) -> Iterator[tuple[str, Family]]:
    folder = exp.folder
    for record in parts_of(folder, "directions").values():
        name, site, classes = (record.parameters[key] for key in ("probe", "site", "classes"))
        for spec in [f"{name}={each}" for each in classes] if len(classes) > 2 else [name]:
            label = f"{spec}={classes[1]}" if len(classes) == 2 else spec
            family = Family(PROBE, f"{label} ({site})", site, record.parameters["layers"], spec)
            yield f"probe:{spec}" if site == "resid" else f"probe:{spec} ({site})", family
    for name in sorted(parts_of(folder, "saes")):
        sae, _ = find_feature(folder, f"feature:{name}:0")
        family = Family(FEATURE, name, sae["site"], [sae["layer"]], name, sae["n_features"])
        yield f"feature:{name}", family
    captures = state_captures(exp.manifest)
    for each in sorted(captures, key=lambda capture: capture.site != "mlp_act"):
        label = f"A {'neuron' if each.site == 'mlp_act' else 'unit'} of {each.site}"
        yield f"unit:{each.site}", Family(UNIT, label, each.site, each.layers, size=each.width)
    for each in captures:
        label = f"A named direction in {each.site}"
        yield f"named:{each.site}", Family(TYPED, label, each.site, each.layers)


class Chosen(NamedTuple):
    """One direction: a family, a layer, and the number or the name that the family needs."""

    family: Family
    layer: int
    number: int
    typed: str

    @classmethod
    def of(cls, page: Page, family: Family) -> Self:
        layer = page.choice("layer", family.layers, family.layers[len(family.layers) // 2])
        number = page.number("number") or 0
        if number >= family.size:
            number = page.choice("number", [0], 0) if family.size else 0
        return cls(family, layer, number, page.text("direction") or "")

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that name it to `top`, `project` and `promoted_tokens`."""
        family, place = self.family, {"site": self.family.site, "layer": self.layer}
        if family.group == FEATURE:
            return {"direction": f"feature:{family.name}:{self.number}"}
        if family.group == UNIT:
            return {"unit": self.number, **place}
        if family.group == PROBE:
            return {"direction": f"probe:{family.name}", **place}
        # Any other text would be the path of a file, and an address must not choose one to read.
        if not is_stored_direction(self.typed) or names_feature(self.typed):
            raise UsageError(f"Name the direction, as {_TYPED_FORMS}.")
        return {"direction": self.typed, **place}

    @property
    def title(self) -> str:
        family = self.family
        kind = "Neuron" if family.site == "mlp_act" else "Unit"
        names = {
            PROBE: f"Probe {family.label}",
            FEATURE: f"Feature {self.number} of {family.name}",
            UNIT: f"{kind} {self.number} of {family.site}",
            TYPED: self.typed or family.label,
        }
        return f"{names[family.group]}, at layer {self.layer}"

    def scores(self, page: Page, where: str | None, *, skip_first: bool) -> tuple[Recorded, str]:
        """Return the `query_id`, `run`, `position` and `score` of some queries' tokens.

        The second result says which tokens have a score, as a phrase.
        """
        manifest = page.exp.manifest
        if self.family.group != FEATURE:
            has_tokens = manifest.find(self.family.site, "token") is not None
            readout = None if has_tokens else manifest.row_readouts[0]
            scores = page.calls.project(
                **self.options, where=where, readout=readout, skip_first=skip_first, save=False
            )
            phrase = "tokens" if has_tokens else f"runs, read at {readout}"
            return scores.select("query_id, run, position, score").df(), phrase
        folder, name = page.exp.folder, self.family.name
        sae, _ = find_feature(folder, self.options["direction"])
        require_current(folder, "features", name, f"SAE {name!r}")
        # Only active features are stored, so a missing row means 0 only if every token was encoded.
        is_whole = not any(sae.get(option) for option in ("condition", "run", "readout"))
        statement = (
            "SELECT query_id, run, position, coalesce(feature.value, 0) AS score "
            "FROM (SELECT query_id, run, position FROM tokens) "
            f"{'LEFT ' if is_whole else ''}JOIN (FROM features WHERE sae = {sql_text(name)} AND "
            f"feature = {self.number}) AS feature USING (query_id, run, position) "
            f"WHERE position >= {int(skip_first)}{f' AND {where}' if where else ''}"
        )
        partial = "tokens on which it is active, since the SAE encoded only a selection"
        return page.calls.sql(statement).df(), "tokens" if is_whole else partial
