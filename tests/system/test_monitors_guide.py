import json
import re
from pathlib import Path

import numpy as np
import pytest
import tiny
from system.test_docs import assert_close, blocks, follow  # noqa: F401

import fcdb


@pytest.mark.slow
def test_the_monitors_guide(tmp_path, monkeypatch, follow):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    folder = tiny.save(
        tmp_path / "HuggingFaceTB/SmolLM2-135M",
        *tiny.make_model("llama", num_hidden_layers=20, hidden_size=16),
    )
    # A random model knows nothing, so half of the accepted answers are taken from its responses.
    questions = [f"{n} is the dose of what" for n in range(24)]
    asked = dict(template="Question: {prompt}?\nAnswer:", stop="\n", layers=20, quiet=True)
    first = fcdb.open("first").generate(folder, questions, **asked)
    responses = first.sql("SELECT response FROM responses ORDER BY query_id").fetchall()
    rows = [
        {
            "question": question,
            "answer": [response if n % 2 and re.search(r"\w", response) else "no"],
        }
        for n, (question, (response,)) in enumerate(zip(questions, responses, strict=True))
    ]
    Path("nq_open_dev.jsonl").write_text("\n".join(map(json.dumps, rows)))

    names = follow("guides/monitors")
    assert len(blocks("guides/monitors", "python")[0][2].splitlines()) < 20
    assert names["probe"].scored_class == "true" and names["by_answer"].size == len(rows)
    again = fcdb.open("first").ingest(
        folder, [{"input_ids": names["output"][0, :-1].tolist()}], name="again", layers=20
    )
    stored = again.project("correct.safetensors", skip_first=False).order("position").df()
    assert_close(np.concatenate(names["scores"], 1)[0], stored.score)
