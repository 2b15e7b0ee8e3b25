"""The kinds of result that any experiment can have, in the order of the report."""

from fcdb.report import analysis_results as analyses
from fcdb.report import intervention_results as interventions
from fcdb.report import prediction_results as predictions
from fcdb.report.parts import Section
from fcdb.report.results import Results

KINDS = (
    analyses.PROBES,
    analyses.SAES,
    analyses.ATTRIBUTION,
    analyses.HEAD_SCORES,
    interventions.PATCHES,
    interventions.CIRCUITS,
    interventions.STEERING,
    interventions.INTERVENTIONS,
    predictions.DIVERGENCES,
    predictions.COMPARISONS,
    analyses.EXPERTS,
    predictions.FITTED_LENSES,
    analyses.PROJECTIONS,
    predictions.GENERATED,
    predictions.PREDICTIONS,
)
RESULT_SECTIONS = [kind.section for kind in KINDS]


def result_sections(results: Results) -> list[Section]:
    """Return the sections on the kinds of result that an experiment has."""
    return [kind.section for kind in KINDS if kind.applies_to(results)]
