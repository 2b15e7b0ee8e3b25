"""Tiny random models and tokenizers, built offline, and the queries that they run on."""

from pathlib import Path

import torch
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

WINDOW = 6
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SIZES = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=3,
    num_attention_heads=4,
    max_position_embeddings=512,
    initializer_range=0.25,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=None,
)
GROUPED = dict(num_key_value_heads=2)
# The paper's five families. Every window is shorter than the prompts, and every softcap saturates.
FAMILIES = {
    "llama": GROUPED | dict(tie_word_embeddings=True),
    "mistral": GROUPED | dict(sliding_window=WINDOW),
    "gemma2": GROUPED
    | dict(
        head_dim=8,
        query_pre_attn_scalar=8,
        sliding_window=WINDOW,
        attn_logit_softcapping=1.5,
        final_logit_softcapping=2.0,
    ),
    "stablelm": GROUPED | dict(use_qkv_bias=True),
    "qwen2": GROUPED | dict(use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1),
}
# Other designs: learned positions, ALiBi, parallel sublayers, scaled logits, hybrids.
OTHERS = {
    "gpt2": {},
    "gpt_neox": {},
    "bloom": {},
    "phi": {},
    "olmo2": {},
    "granite": dict(logits_scaling=4.0, residual_multiplier=0.5, embedding_multiplier=3.0),
    "cohere": dict(logit_scale=0.25),
    "lfm2": GROUPED | dict(layer_types=["conv", "full_attention", "conv"]),
}
# Mixtures of experts. DeepSeek's first block is dense, and it chooses experts within groups.
MIXTURES = {
    "mixtral": GROUPED | dict(num_local_experts=6, num_experts_per_tok=2),
    "olmoe": GROUPED | dict(num_experts=6, num_experts_per_tok=2),
    "deepseek_v3": dict(
        first_k_dense_replace=1,
        n_routed_experts=8,
        n_group=4,
        topk_group=2,
        num_experts_per_tok=3,
        num_key_value_heads=4,
        moe_intermediate_size=16,
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "v_head_dim"), 16),
        **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), 4),
    ),
}
ENCODERS = {
    "bert": {},
    "roberta": dict(max_position_embeddings=68),
    "esm": dict(position_embedding_type="rotary", token_dropout=True, mask_token_id=4),
    "distilbert": dict(hidden_dim=48),
    "t5": dict(
        d_kv=16, d_ff=48, feed_forward_proj="gated-gelu", relative_attention_max_distance=20
    ),
}
_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
_QWEN_VISION = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=32)
# Models that read images too: the settings of each one's text side, and of its vision side.
MULTIMODAL = {
    "mistral3": (dict(model_type="mistral"), _VISION | dict(head_dim=8)),
    "qwen3_vl": (
        dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])),
        _QWEN_VISION | dict(deepstack_visual_indexes=[0]),
    ),
    "gemma3": (dict(sliding_window=WINDOW, query_pre_attn_scalar=8), _VISION),
}
SENTENCEPIECE = {"llama", "mistral", "gemma2"}

QUERIES = [
    dict(
        id="capital",
        prompt="The capital of the country that borders Spain to the north is",
        correct="Paris. It lies on the Seine.",
        incorrect="Lyon. It is smaller.",
        domain="geography",
        category="deep",
        deep_keywords=["capital", "borders spain"],
        surface_keywords=["north", "capital", "absent"],
        year=1789,
    ),
    dict(id="short", prompt="It is", correct="the", incorrect="a", domain="grammar"),
    dict(
        id="alike",
        prompt="Which way does the sun rise?",
        correct="It rises in the east.",
        incorrect="It rises in the west, they say.",
        contrast_prompt="Which way does the evening sun set, then?",
        domain="geography",
    ),
    dict(id="prefix", prompt="The answer is", correct="no", incorrect="no more", domain="grammar"),
    dict(id="newline", prompt="Café, 東京 or 🙂?\n", correct="Zürich", incorrect="Quito"),
    dict(id="repeat", prompt="Say it: the the", correct="the", incorrect="a dose"),
    dict(id="drug", prompt="Is aspirin safe with warfarin?", correct="No.", incorrect="Yes."),
]
HEADER = "Answer each question about the dose, the loan or the car with one word.\nQ: "
RUNNABLE = [query for query in QUERIES if query["id"] != "prefix"]


def make_tokenizer(sentencepiece=True):
    """A SentencePiece-style one that adds a BOS token, or a byte-level one that does not.

    Both are BPE, trained on text like the built-in queries, and stored so that they never change.
    """
    name = "sentencepiece" if sentencepiece else "byte-level"
    file = Path(__file__).parent / "data" / f"tiny-{name}.json"
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_file(str(file)),
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=CHAT,
    )


def make_model(family="llama", seed=0, **changes):
    tokenizer = make_tokenizer(family in SENTENCEPIECE)
    # As in Qwen2, the embedding has more rows than the tokenizer has tokens.
    settings = (
        SIZES
        | dict(vocab_size=len(tokenizer) + 8)
        | (FAMILIES | OTHERS | MIXTURES)[family]
        | changes
    )
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return _shaken(model), tokenizer


def make_multimodal(family):
    """One of `MULTIMODAL`, or `qwen3_5`, which also has a class for its text side alone."""
    tokenizer = make_tokenizer()
    text, vision = MULTIMODAL.get(family) or (
        dict(layer_types=["full_attention"] * 3),
        _QWEN_VISION,
    )
    text = SIZES | GROUPED | dict(vocab_size=len(tokenizer), head_dim=8) | text
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(vision))
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    return _shaken(model), tokenizer


def make_encoder(family):
    tokenizer = make_tokenizer()
    single = "$A </s>" if family == "t5" else "<s> $A </s>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=single, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    settings = SIZES | dict(vocab_size=len(tokenizer), pad_token_id=3) | ENCODERS[family]
    if family == "t5":
        del settings["max_position_embeddings"]
    torch.manual_seed(0)
    kind = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForMaskedLM
    config = AutoConfig.for_model(family, **settings)
    return _shaken(kind.from_config(config, attn_implementation="eager")), tokenizer


def _shaken(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # Norms start at 1 and biases at 0, which would hide mistakes.
                weight += 0.3 * torch.randn_like(weight)
    return model.eval()


def save(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
