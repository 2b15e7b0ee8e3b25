"""What overlaps the next pass, while a partition is written."""

import threading

import pytest
import torch

from fcdb.errors import StoreError
from fcdb.ingest import pipeline
from fcdb.ingest.capturer import Capturer
from fcdb.ingest.costs import default_partition_tokens
from fcdb.model import hardware
from fcdb.store.sites import Capture
from fcdb.store.storage import DiskStorage

TEXTS = [f"{n} is the dose, and the loan is high." for n in range(3)]
OPTIONS = {"partition_tokens": 8, "quiet": True}


@pytest.mark.parametrize("taking_turns", [True, False])
def test_a_pass_overlaps_flushing_and_only_with_a_free_core_compressing(
    db, llama_folder, monkeypatch, taking_turns
):
    put, compute = DiskStorage.put, Capturer.compute
    second_pass, events = threading.Event(), []

    def slow_put(storage, key, parts):
        if key.endswith("hidden/c/0/0/0"):
            second_pass.wait(0.2 if taking_turns else 30)
            events.append("compressed")
            parts = list(parts)
            assert second_pass.wait(30)  # The flush ends only once that has begun.
        put(storage, key, parts)

    def noted(capturer, folder, partition, **options):
        if partition.number == 1:
            events.append("pass")
            second_pass.set()
        return compute(capturer, folder, partition, **options)

    monkeypatch.setattr(pipeline, "takes_every_core", lambda _: taking_turns)
    monkeypatch.setattr(DiskStorage, "put", slow_put)
    monkeypatch.setattr(Capturer, "compute", noted)
    db.ingest(llama_folder, TEXTS, **OPTIONS)
    assert events[:2] == (["compressed", "pass"] if taking_turns else ["pass", "compressed"])


def test_a_failed_write_ends_the_wait_for_it(db, llama_folder, monkeypatch):
    put = DiskStorage.put

    def full(storage, key, parts):
        if "hidden/c/" in key:
            raise OSError(28, "No space left on device")
        put(storage, key, parts)

    monkeypatch.setattr(pipeline, "takes_every_core", lambda _: True)
    monkeypatch.setattr(DiskStorage, "put", full)
    with pytest.raises(StoreError, match="No space left"):
        db.ingest(llama_folder, TEXTS, **OPTIONS)


def test_only_a_cpu_with_a_thread_on_each_core_is_full(monkeypatch):
    monkeypatch.setattr(hardware, "CPU_COUNT", torch.get_num_threads())
    assert hardware.takes_every_core(torch.device("cpu"))
    assert not hardware.takes_every_core(torch.device("cuda"))
    monkeypatch.setattr(hardware, "CPU_COUNT", torch.get_num_threads() + 1)
    assert not hardware.takes_every_core(torch.device("cpu"))


@pytest.mark.parametrize(
    ("n_layers", "n_units", "on_cpu", "on_gpu"),
    [(1, 768, 32768, 32768), (8, 1536, 2048, 8192), (29, 1536, 2048, 4096), (33, 4096, 2048, 2048)],
)
def test_a_gpu_gets_a_whole_pass_unless_that_takes_over_a_gibibyte(
    n_layers, n_units, on_cpu, on_gpu
):
    captures = [Capture("resid", "token", tuple(range(n_layers)), n_units)]
    assert default_partition_tokens(captures, on_cpu=True) == on_cpu
    assert default_partition_tokens(captures, on_cpu=False) == on_gpu
