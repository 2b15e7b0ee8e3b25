"""The values that a mean ablation puts in a part's place."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from fcdb.model.gradients import tokens_from
from fcdb.model.hardware import upload
from fcdb.model.inputs import ModelInput, Read, SiteLayer
from fcdb.model.runner import Runner
from fcdb.patching.sweeps import MAX_AVERAGED
from fcdb.store.selection import Selection


def first_averaged(n_tokens: int) -> int:
    """Return where a mean starts. Position 0 is left out, as its values are often far larger."""
    return min(1, n_tokens - 1)


def site_means(
    everything: Selection, runner: Runner, sites: Iterable[str]
) -> dict[SiteLayer, Tensor]:
    """Return each site's mean (1, unit) in each block, over the tokens of the first prompts."""
    prompts = everything.only(everything.queries.index[:MAX_AVERAGED]).with_runs("query")
    trials = [
        ModelInput(ids.astype(np.int64)) for ids in prompts.tokens(["token_ids"])["token_ids"]
    ]
    numbers, positions = tokens_from(trials, [first_averaged(len(t.token_ids)) for t in trials])
    places = [(site, block) for site in sites for block in runner.anatomy.sites[site]]
    reads = [Read(site, [block], numbers, positions, rows=numbers) for site, block in places]
    shares = (np.bincount(numbers)[None] / len(numbers)).astype(np.float32)
    weights = upload(shares, runner.anatomy.device)
    by_prompt = runner.run(trials, reads)
    return {place: weights @ means[0] for place, means in zip(places, by_prompt, strict=True)}
