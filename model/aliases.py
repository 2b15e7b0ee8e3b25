"""Short names for the paper's models and for the small ones that the tests use."""

from typing import NamedTuple


class Alias(NamedTuple):
    alias: str
    hub_id: str
    parameters: str
    layers: int
    units: int
    in_paper: bool


ALIASES = {
    entry.alias: entry
    for entry in (
        Alias("llama-2-13b", "meta-llama/Llama-2-13b-hf", "13B", 40, 5120, True),
        Alias("mistral-7b", "mistralai/Mistral-7B-v0.3", "7B", 32, 4096, True),
        Alias("llama-3.2-3b", "meta-llama/Llama-3.2-3B", "3B", 28, 3072, True),
        Alias("gemma-2-2b", "google/gemma-2-2b", "2B", 26, 2304, True),
        Alias("stablelm-2-1.6b", "stabilityai/stablelm-2-1_6b", "1.6B", 24, 2048, True),
        Alias("llama-3.2-1b", "meta-llama/Llama-3.2-1B", "1B", 16, 2048, True),
        Alias("qwen2-1.5b", "Qwen/Qwen2-1.5B", "1.5B", 28, 1536, True),
        Alias(
            "smollm2-1.7b-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "1.7B", 24, 2048, False
        ),
        Alias(
            "smollm2-360m-instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "360M", 32, 960, False
        ),
        Alias(
            "smollm2-135m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", "135M", 30, 576, False
        ),
        Alias("pythia-160m", "EleutherAI/pythia-160m", "160M", 12, 768, False),
        Alias("gpt2", "openai-community/gpt2", "124M", 12, 768, False),
    )
}


def hub_id(name: str) -> str:
    return ALIASES[name.lower()].hub_id if name.lower() in ALIASES else name


def short_name(model: str) -> str:
    """A model's alias, or else the last part of its id or path.

    >>> short_name("meta-llama/Llama-2-13b-hf"), short_name("/models/My-Model")
    ('llama-2-13b', 'my-model')
    """
    aliases = {entry.hub_id.lower(): entry.alias for entry in ALIASES.values()}
    return aliases.get(model.lower(), model.rpartition("/")[2].lower())
