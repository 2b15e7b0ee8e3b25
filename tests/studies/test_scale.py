"""The saved statement on scale and architecture, on made-up findings."""

import duckdb
import pandas as pd
import pytest

from fcdb.studies.forced_completion.tables import saved_sql

# Each experiment's model, its lowest kappa, whether it knows the answers, and its prompt.
EXPERIMENTS = {
    "small": ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.4, True, "p"),
    "medium": ("HuggingFaceTB/SmolLM2-360M-Instruct", 0.3, True, "p"),
    "large": ("/home/me/SmolLM2-1.7B-Instruct", 0.05, True, "p"),
    "untrained": ("./smollm2-135m-untrained", 0.0, False, "p"),
    "gpt2": ("openai-community/gpt2", 0.45, True, "p"),
    "stablelm": ("stabilityai/stablelm-2-1_6b", 0.2, True, "other"),
}


def test_a_model_is_compared_with_relatives_and_peers_that_know_the_same_queries():
    rows = pd.DataFrame(EXPERIMENTS, ["model", "estimate", "knows", "prompt"]).T.infer_objects()
    connection = duckdb.connect()
    connection.register("made_up", rows.reset_index(names="experiment"))
    connection.execute("""
        CREATE VIEW experiments AS SELECT experiment, model, 12 AS n_layers, 768 AS n_units,
            50257 AS n_vocab, 'raw' AS template, NULL AS system, NULL AS prefix FROM made_up;
        CREATE VIEW queries AS
            SELECT experiment, 0 AS ordinal, prompt, 'a' AS correct, 'b' AS incorrect FROM made_up;
        CREATE VIEW findings AS SELECT experiment, unnest(['knowledge', 'commitment']) AS finding,
            'answer' AS readout, if(knows, 'seen', 'not seen') AS verdict, estimate,
            estimate - 0.01 AS low, estimate + 0.02 AS high FROM made_up""")
    found = connection.sql(saved_sql("scale")).df()
    found = found[found.measure == "sigma"].set_index("experiment").loc[[*EXPERIMENTS]]
    assert found.family.tolist() == [*["smollm2"] * 4, "gpt2", "stablelm-2"]
    sizes = [135e6, 360e6, 1.7e9, 135e6, 124.4e6, 1.6e9]
    assert found.parameters.tolist() == pytest.approx(sizes, rel=0.01)
    assert found.size_from.eq("shape").to_list() == [name == "gpt2" for name in EXPERIMENTS]
    assert found.smaller.dropna().to_dict() == {"medium": "small", "large": "medium"}
    assert found.change_with_size.dropna().tolist() == pytest.approx([0.1, 0.25])
    assert found.peer.dropna().to_dict() == {"small": "gpt2", "gpt2": "small"}
    figures = found.loc["small", ["low", "value", "high", "gap_to_peer", "n_models", "n_families"]]
    assert figures.tolist() == pytest.approx([0.08, 0.1, 0.11, 0.05, 4, 2])
    assert found.reading["untrained"].startswith("Not compared")
