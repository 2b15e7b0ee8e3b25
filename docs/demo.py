"""What `make demo` runs: the study on a small model, from its queries to its findings."""

import fcdb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    db = fcdb.open()
    questions = db.ingest(MODEL, "builtin:constraints", limit=60)
    facts = db.ingest(MODEL, "builtin:facts")

    # The default sweeps trace every token at every layer, which takes seconds for each fact.
    facts.patch(where="ordinal < 6")
    for sweep in ("attn", "mlp"):
        facts.patch(sweep, where="ordinal < 100")

    questions.analyze()
    facts.analyze()
    facts.probe("run")
    page = db.report([facts.name, questions.name])
    print(f"{facts.headline()}\n\nThe report is {page}")
    print("To browse the texts, probes and states, run: .venv/bin/fcdb explore")
