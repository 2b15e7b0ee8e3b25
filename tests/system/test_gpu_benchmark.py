"""bench/gpu.py must run, and must notice wrong values. Its timings are not judged here."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from pretend_gpu import PretendGpus

FOLDER = Path(__file__).parents[2] / "bench"


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(FOLDER / "gpu.py"))
    monkeypatch.setattr(names["limits"], "disk_rate", lambda *_: 1e9)
    return names


def count_verdicts(capsys):
    return len(re.findall(r"target .* (met|MISSED)$", capsys.readouterr().out, re.M))


@pytest.mark.slow
def test_every_case_runs_on_the_cpu(bench, capsys):
    bench["main"](["--tiny", "--device", "cpu"])
    assert count_verdicts(capsys) == 8


@pytest.mark.exhaustive
def test_every_case_runs_on_a_pretend_gpu(bench, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A pretend GPU")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with PretendGpus():
        bench["main"](["--tiny"])
    assert count_verdicts(capsys) == 8


def test_a_sweep_whose_patches_do_nothing_is_an_error(bench):
    expected = torch.tensor([[5.0, 5.01, 4.99]]).numpy()
    bench["report_sweep"](1, expected + 1e-5, 1, expected)
    with pytest.raises(AssertionError):
        bench["report_sweep"](1, 0 * expected + 5, 1, expected)


def test_it_fails_without_cuda(bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA device"):
        bench["main"]([])
