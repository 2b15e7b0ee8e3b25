"""The experiments behind docs/results.md. Each resumes where it stopped."""

from functools import partial

MODELS = (
    "smollm2-1.7b-instruct",
    "smollm2-360m-instruct",
    "smollm2-135m-instruct",
    "pythia-160m",
    "gpt2",
)
COUNTERFACT = f"{MODELS[0]}-counterfact"
GENERATED = f"{MODELS[1]}-counterfact-generated"
N_FACTS = 300
PATCHED = "ordinal < 60"


def forced(db, model, name, **options):
    experiment = db.ingest(model, name=name, attention="readout", **options)
    experiment.analyze()
    experiment.patch(where=PATCHED)


def steps(db, counterfact):
    """What makes each experiment, by its name."""
    facts = {"queries": counterfact, "limit": N_FACTS}
    asking = {"ask_options": True, "max_new_tokens": 12, "attention": "none"}
    return {model: partial(forced, db, model, model) for model in MODELS} | {
        COUNTERFACT: partial(forced, db, MODELS[0], COUNTERFACT, **facts),
        GENERATED: partial(db.generate, MODELS[1], name=GENERATED, **facts, **asking),
    }
