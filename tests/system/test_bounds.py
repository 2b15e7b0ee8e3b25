"""Every numeric option refuses a value of the wrong type or past its bound, quickly and by name."""

import json

import pytest

# It runs in a process with a cap on its memory, so that a missing bound cannot harm the machine.
PROGRAM = """
import json, resource, signal, sys, warnings
import numpy as np, fcdb

path, model = sys.argv[1:]
db = fcdb.open(path)
exp, vector = db["tiny"], np.ones(32)
quiet = {"quiet": True}
rows = [{"text": f"It is {n}.", "odd": n % 2} for n in range(20)]
texts = db.ingest(model, rows, layers=1, name="texts", **quiet)
one = {"where": "ordinal = 1", **quiet}
names = (f"n{n}" for n in range(999))
sae = {"W_enc": np.eye(32), "W_dec": np.eye(32), "b_enc": np.zeros(32), "b_dec": np.zeros(32)}

def ingesting(method):
    return lambda **o: method(model, ["It is"], name=next(names), **quiet, **o)

CALLS = {
    "limit max_tokens seed partition_tokens layers": ingesting(db.ingest),
    "max_new_tokens": ingesting(db.generate),
    "layer": exp.token_states,
    "layer size seed epochs rank world_size buffer_mb":
        lambda **o: next(exp.batches(**{"layer": 1} | o)),
    "layer k unit context": lambda **o: exp.top(**{"unit": 0, "layer": 1} | o),
    "layer unit": lambda **o: exp.project(**{"unit": 0, "layer": 1} | o),
    "layer k": lambda **o: exp.neighbours("short", **{"layer": 1} | o),
    "layers permutations max_rows seed": lambda **o: texts.probe("odd", **quiet, **o),
    "layers": lambda **o: exp.export(f"{path}-{next(names)}.parquet", **quiet, **o),
    " layers": lambda **o: exp.copy_to(f"{path}-{next(names)}", **quiet, **o),
    "  layers": lambda **o: exp.drop(**quiet, **o),
    "held_out seed": lambda **o: exp.fit_lens(**quiet, **o),
    "layer input_scale": lambda **o: exp.encode(sae, **{"layer": 1, "site": "resid"} | o, **quiet),
    "width": lambda **o: exp.patch("span", **one, **o),
    "check": lambda **o: exp.patch("attribution", **one, **o),
    "steps sizes seed": lambda **o: exp.circuit(**quiet, **o),
    "layer scale generate positions length tokens probe_layer seed":
        lambda **o: exp.steer(vector, **{"layer": 1} | o, name=next(names), **one),
    "layer components max_points": lambda **o: exp.plot.pca(**{"layer": 1} | o),
    "block head": lambda **o: exp.plot.attention_map("short", **{"block": 0} | o),
    "n_edges": exp.plot.circuit,
}
VALUES = {
    "text": "x5", "fraction": 1.5, "nan": float("nan"), "negative": -10**12, "large": 10**12,
    "huge": 10**400, "range": range(10**10),
}

def stop(*_):
    raise TimeoutError

signal.signal(signal.SIGALRM, stop)
warnings.simplefilter("ignore")
with open("/proc/self/statm") as sizes:
    cap = int(sizes.read().split()[0]) * resource.getpagesize() + 6 * 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
outcomes = []
for options, call in CALLS.items():
    for option, (kind, value) in ((o, v) for o in options.split() for v in VALUES.items()):
        signal.alarm(60)
        try:
            call(**{option: value})
            outcome = "accepted"
        except fcdb.FcdbError as error:
            outcome = f"refused: {error}"
        except Exception as error:
            outcome = f"failed: {error!r}"
        outcomes.append([option, kind, outcome[:200]])
print(json.dumps(outcomes))
"""
# These mean something: a fraction of a vector, or more of a thing than there is.
MEANINGFUL = {
    "fraction": {"scale", "length", "input_scale"},
    "negative": {"scale"},
    "large": {"limit", "max_tokens", "seed", "k", "context", "max_points", "check"}
    | {"scale", "length", "input_scale"},
}


@pytest.mark.slow
@pytest.mark.skipif("sys.platform != 'linux'", reason="it needs a cap on memory")
def test_no_numeric_option_crashes_hangs_or_takes_nonsense(copy, llama_folder, python):
    outcomes = json.loads(python(PROGRAM, copy.path, llama_folder))
    assert [each for each in outcomes if each[2].startswith("failed")] == []
    accepted = [(option, kind) for option, kind, outcome in outcomes if outcome == "accepted"]
    assert [(o, kind) for o, kind in accepted if o not in MEANINGFUL.get(kind, ())] == []
    messages = {(option, kind): outcome for option, kind, outcome in outcomes}
    for case in (("max_new_tokens", "large"), ("partition_tokens", "large"), ("layers", "range")):
        assert case[0] in messages[case]
