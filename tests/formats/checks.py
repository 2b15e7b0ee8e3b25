"""What the tests of each released format share."""

import hashlib

from transformers import AutoModelForCausalLM, AutoTokenizer

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def load_plain(saved):
    """Return an archive's model and its tokenizer, as transformers loads them."""
    model = AutoModelForCausalLM.from_pretrained(saved, attn_implementation="eager")
    return model, AutoTokenizer.from_pretrained(saved)


def file_states(exp, *patterns):
    """Return what would show that a file had been written again, even with the same bytes."""
    files = (file for pattern in patterns for file in exp.path.glob(pattern) if file.is_file())
    return {
        file: (
            hashlib.sha256(file.read_bytes()).digest(),
            file.stat().st_mtime_ns,
            file.stat().st_ino,
        )
        for file in files
    }


def stored_files(exp):
    return file_states(exp, "activations.zarr/*/c/**/*", "commits/*", "plan/*/*")
