import numpy as np
import pandas as pd
import pytest
import tiny
from system.test_docs import DEMO, blocks, follow  # noqa: F401

import fcdb


@pytest.mark.slow
def test_the_probes_guide(tmp_path, monkeypatch, follow):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    tiny.save(tmp_path / DEMO, *tiny.make_model("llama", num_hidden_layers=10, hidden_size=16))
    rows = [
        (f"The city of {n} is in {country}.", label, f"c{n}")
        for n in range(20)
        for label, country in ((1, "Spain"), (0, "the north"))
    ]
    pd.DataFrame(rows, columns=["statement", "label", "city"]).to_csv("cities.csv", index=False)
    names = follow("guides/probes")
    truth, moved = names["truth"], names["moved"]
    # Here the country gives the label away, so negation reverses what words alone would say.
    assert truth.n_groups == 20 and truth.layer.values.tolist() == [0, 5, 10]
    assert truth.score[0] == 0.5 and truth.p[1] == 0.005 and (truth.baseline == 1).all()
    np.testing.assert_array_equal(moved.train_score, truth.score)
    assert moved.auroc[1] < 0.5 and (moved.p > 0.05).all()
    assert names["by_token"].readout == "all" and "mass_mean" in names["outputs"][-1]
    assert len(blocks("guides/probes", "python")[0][2].splitlines()) < 20
    assert fcdb.open()["cities"].info()["results"]["directions"] == "current"
