"""The study's result tables, and its saved SQL statements in `sql/`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fcdb.store.files import cached_by_file
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.parquet import read_table, schema
from fcdb.store.results import provenance_of
from fcdb.store.tables import Table

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

READOUTS = ("answer", "end")
SQL_FOLDER = Path(__file__).parent / "sql"
# The columns that the study adds to the `queries` table.
QUERY_COLUMNS = schema("""
    prompt:text correct:text incorrect:text domain:text category:text
    contrast_prompt:text deep_keywords:texts surface_keywords:texts missing_keywords:texts
    correct_token:text incorrect_token:text control_token:text
    correct_token_id:int incorrect_token_id:int control_token_id:int
    statement:text label:bool response:text query_group:text
""")
PATCH_SUMMARIES = ("patch_curves", "patch_bands", "patch_tests")
_OF_TWO_EXPERIMENTS = ("cross_transfer", "generation_geometry", "generation_curves")
_LAYER = "layer:int depth"
_PROBE = f"readout:text scheme:text {_LAYER}"
_PATCH = "sweep:text variant:text readout:text reverse:bool metric:text subset:text"
_RECOVERY = "recovery low high effect effect_low effect_high ratio_mean ratio_sd probe_change n:int"


def _pools_prompt_lengths(folder: ExperimentFolder, file: Location) -> bool:
    """Return whether a stored `patch_curves` averages each position over prompts of unequal length.

    Release 0.2.0 did that. A new table version would also have made the correct summaries stale.
    """
    record = provenance_of(file)
    # That release did not record the call.
    return not (record and record.call) and _has_uneven_positions(file)


@cached_by_file(256)
def _has_uneven_positions(file: Location) -> bool:
    place = ["sweep", "metric", "position"]
    rows = read_table(file, columns=[*place, "n"], filters=[("position", ">=", 0)]).to_pandas()
    n_queries = rows[~rows["sweep"].str.startswith("checked")].groupby(place)["n"].max()
    return bool((n_queries.groupby(place[:2]).nunique() > 1).any())


def _table(name: str, columns: str) -> Table:
    made_by = "fcdb patch" if name in PATCH_SUMMARIES else "fcdb analyze"
    needs_other = name in _OF_TWO_EXPERIMENTS
    made_by = "fcdb transfer" if needs_other else made_by
    is_outdated = _pools_prompt_lengths if name == "patch_curves" else None
    return Table(
        name,
        columns,
        made_by,
        file_per="train_experiment" if name == "cross_transfer" else None,
        is_outdated=is_outdated,
        is_reserved=True,
        needs_other=needs_other,
    )


SCHEMAS = {
    table: _table(table, columns).schema
    for table, columns in {
        "behaviour": """query_id:text logprob_correct logprob_incorrect prefers_correct:bool
            prefers_correct_token:bool margin contrast_margin option_probability""",
        "knowledge": "query_id:text net_margin known:bool basis:text",
        "geometry": f"""query_id:text readout:text {_LAYER} trajectory_cos displacement_cos
            norm_ratio norm_correct norm_incorrect radial angular""",
        "commitment": f"query_id:text run:text readout:text {_LAYER} logit_diff kappa",
        "attention": """query_id:text run:text readout:text block:int
            deep_mass surface_mass deep_share""",
        "paper_attention": """query_id:text run:text readout:text block:int
            paper_deep_mass paper_surface_mass paper_deep_share""",
        "controls": f"""query_id:text {_LAYER} pull_correct pull_incorrect asymmetry
            control_cos_correct control_cos_incorrect cos_asymmetry""",
        "responses": "query_id:text logprob",
        "probes": f"""{_PROBE} fold:int accuracy auroc neutral_accuracy neutral_auroc
            n_train:int n_test:int converged:bool headline:bool""",
        "probe_scores": f"query_id:text run:text {_PROBE} fold:int score",
        "probe_directions": f"{_PROBE} fold:int weights:vector intercept mean_difference:vector",
        "probe_null": f"""{_PROBE} accuracy null_low null_high p p_fwer baseline p_baseline
            headline:bool""",
        "probe_baseline": """scheme:text fold:int accuracy auroc token_accuracy overlap_accuracy
            headline:bool""",
        "transfer": f"""readout:text {_LAYER} train_domain:text test_domain:text fold:int
            auroc pooled_auroc n_test:int converged:bool""",
        "transfer_gap": f"readout:text {_LAYER} within across gap low high p",
        "curves": f"""readout:text measure:text run:text subset:text {_LAYER}
            mean sd low high n:int n_undefined:int""",
        "tests": """readout:text measure:text comparison:text test:text layer:int
            statistic p p_fdr p_fwer superiority rank_biserial n1:int n2:int""",
        "verdicts": """measure:text subset:text verdict:text asymmetry low high mean_correct
            mean_incorrect n_queries:int n_groups:int sd p imbalance unbalanced:bool""",
        "findings": "finding:text readout:text verdict:text estimate low high text:text",
        "cross_transfer": f"""train_experiment:text readout:text {_LAYER} auroc low high
            n_correct:int n_incorrect:int n_shared:int baseline_auroc baseline_low baseline_high
            words_auroc p""",
        "patch_curves": f"{_PATCH} {_LAYER} head:int position:int {_RECOVERY}",
        "patch_bands": f"{_PATCH} band:text {_RECOVERY}",
        "patch_tests": f"""sweep:text variant:text readout:text {_LAYER} head:int
            forward backward difference low high p p_fdr p_fwer n:int""",
    }.items()
}
# The names of the variables and dimensions that the functions of `fcdb.analysis` return.
ARRAY_NAMES = frozenset({"labeling", "swaps"}.union(*(table.names for table in SCHEMAS.values())))
# These tables have no array form, so their column names are left out of ARRAY_NAMES.
SCHEMAS |= {
    table: _table(table, columns).schema
    for table, columns in {
        "knowledge_curve": f"{_LAYER} share low high chance n_groups:int lasting:bool",
        "probe_curves": f"readout:text subset:text {_LAYER} accuracy low high auroc n:int",
        "corridors": """readout:text subset:text first_domain:text second_domain:text
            auroc others within gap low high p p_fwer planned:bool n_groups:int""",
        "deep_neutral": """readout:text measure:text run:text deep neutral n_layers:int
            n_significant:int peak_superiority differs_at_layer0:bool
            difference low high p n_word_pairs:int""",
        "generation_geometry": f"""forced_experiment:text query_id:text {_LAYER} is_right:bool
            same_tokens:bool cos_correct cos_incorrect forced_cos norm_ratio""",
        "generation_curves": f"""forced_experiment:text subset:text measure:text {_LAYER}
            mean sd low high n:int""",
    }.items()
}
CHOICES = Table(
    "choices",
    "query_id:text choice:int text:text logprob n_tokens:int is_answer:bool is_chosen:bool",
    is_reserved=True,
)
CHOICE_ACCURACY = Table(
    "choice_accuracy", "rule:text n:int accuracy low high chance", is_reserved=True
)


def to_rows(measures: "xr.Dataset", dims: Sequence[str]) -> "pd.DataFrame":
    """Flatten a Dataset into one row for each combination of `dims`, with `depth` if it has one.

    The column for the dimension `query` is called `query_id`.
    """
    import pandas as pd

    sizes = {dim: measures.sizes[dim] for dim in dims}
    depth = ["depth"] if "depth" in measures.coords else []
    names = [*dims, *depth, *measures.data_vars]
    columns = {name: measures[name].variable.set_dims(sizes).values.ravel() for name in names}
    return pd.DataFrame({"query_id" if k == "query" else k: v for k, v in columns.items()})


def saved_sql(name: str) -> str:
    """Return the text of one of the study's saved SQL statements."""
    return (SQL_FOLDER / f"{name}.sql").read_text(encoding="utf-8")
