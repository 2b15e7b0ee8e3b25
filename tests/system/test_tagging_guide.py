import shutil

import pytest
from system.test_docs import follow, gpt2, gpt2_folder, workspace  # noqa: F401


@pytest.mark.slow
def test_the_tagging_guide(workspace, follow, public_data):  # noqa: F811
    treebank = shutil.copy(public_data("ud_english_pud.conllu"), ".")
    names = follow("guides/tagging")
    with open(treebank, encoding="utf-8") as lines:  # noqa: PTH123
        words = [line.split("\t") for line in lines if line.partition("\t")[0].isdigit()]
    subjects = sorted(word[3] for word in words if word[7] == "nsubj")
    assert sorted(names["subjects"].upos.values) == subjects
    # Even a random embedding tells tokens apart, and so shows many words' tags.
    tags = names["tags"]
    assert tags.layer.values.tolist() == [0, 4, 8, 12] and tags.low[0] > 2 * tags.chance.max()
