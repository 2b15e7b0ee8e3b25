"""Capturing on a dask.distributed cluster whose workers share the database's disk or bucket.

Only the coordinator commits, so a worker that outlives its task cannot touch committed data. On a
disk, each worker writes to its own folder. In a bucket, it never overwrites a shard.
"""

import asyncio
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from threading import Lock
from typing import Any

import torch

from fcdb.cluster import connect
from fcdb.errors import SettingsMismatchError, StoreError
from fcdb.ingest.capturer import Capturer
from fcdb.ingest.options import IngestOptions
from fcdb.model.hardware import choose_device, explaining_out_of_memory
from fcdb.model.identity import open_same_model
from fcdb.model.source import SavedModel
from fcdb.store.arrays import GROUP, Activations
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Indices, Partition
from fcdb.store.storage import Storage
from fcdb.terminal import Reporter

TASKS_PER_WORKER = 4


@dataclass(frozen=True)
class _Job:
    key: str
    folder: ExperimentFolder
    model: str
    options: IngestOptions
    longest_run: Indices


_Result = tuple[Partition, Storage, dict[str, Any]]


def workers_use_cpu(options: IngestOptions) -> bool:
    """Return whether the cluster will capture on CPUs alone.

    Unless `options` names a device, this connects to the cluster and asks its workers. They may
    wait for hours in a job queue, so if none has started they are taken to have GPUs, whose
    partitions also work on a CPU.
    """
    if options.device not in (None, "auto"):
        return str(options.device).lower().startswith("cpu")
    with connect(str(options.scheduler)) as client:
        asked = [
            client.submit(_uses_cpu, workers=[worker], allow_other_workers=True, pure=False)
            for worker in client.nthreads()
        ]
        return bool(asked) and all(client.gather(asked))


def _uses_cpu() -> bool:
    return choose_device(None).type == "cpu"


def capture_on_cluster(
    folder: ExperimentFolder,
    partitions: list[Partition],
    model: str,
    options: IngestOptions,
    longest_run: Indices,
    client: Any,
    reporter: Reporter,
) -> None:
    """Compute partitions on a dask client's workers, and commit them as they finish.

    `model` is the hub id or folder that each worker loads. `longest_run` has the token ids of the
    longest run, with which a worker checks how to run the model.
    """
    from distributed import as_completed

    uncommitted = {partition.number for partition in partitions}
    n_tokens = sum(partition.size.token for partition in partitions)
    finished: dict[int, _Result] = {}
    job = _Job(uuid.uuid4().hex, folder, model, options, longest_run)
    waiting, running = iter(partitions), as_completed(loop=client.loop)
    try:
        with reporter.progress("Capturing", n_tokens) as advance:
            while True:
                room = TASKS_PER_WORKER * max(len(client.nthreads()), 1) - running.count()
                for partition in islice(waiting, max(room, 0)):
                    draft = folder.shard_storage.for_worker()
                    running.add(client.submit(_capture, job, partition, draft, pure=False))
                if running.is_empty():
                    break
                result = next(running).result()
                finished[result[0].number] = result
                for number in sorted(finished):
                    # A prefix is committed before the runs that share it.
                    if uncommitted.isdisjoint(finished[number][0].needs):
                        advance(_commit(folder, *finished.pop(number)))
                        uncommitted.remove(number)
    finally:
        with suppress(Exception):  # The cluster may be gone.
            client.cancel(list(running.futures))
            client.run(_finish, job.key, on_error="ignore")
        folder.storage.clear_workers()


def _commit(
    folder: ExperimentFolder, partition: Partition, draft: Any, record: dict[str, Any]
) -> int:
    """Move a worker's shards into place and commit them. Return their number of tokens.

    `draft` is the storage that the worker wrote to, and `record` has the fields of the commit.
    """
    folder.storage.take_over(draft, [f"{GROUP}/{name}" for name in record["files"]])
    folder.commit(partition, record)
    return partition.size.token


# A worker process holds one model, and runs one partition at a time on it.
_lock, _held, _capturers = Lock(), ExitStack(), dict[str, tuple[Capturer, Activations]]()


def _capture(job: _Job, partition: Partition, draft: Storage) -> _Result:
    if not job.folder.exists():
        raise StoreError(
            f"A worker cannot see {job.folder.path}. Put `--db` on a shared disk, or in a bucket."
        )
    with _lock, torch.no_grad(), explaining_out_of_memory():
        if job.key not in _capturers:
            _release()
            _capturers[job.key] = _load(job), job.folder.activations()
        capturer, activations = _capturers[job.key]
        values = capturer.compute(job.folder, partition)
    arrays, measured = values()
    written = activations.write(partition, arrays, to=draft)
    return partition, draft, capturer.record | measured | written


def _load(job: _Job) -> Capturer:
    options, manifest = job.options, job.folder.manifest
    recorded = manifest.settings.revision
    source = SavedModel(job.model, manifest.settings.hub_commit, options.trust_remote_code)
    if source.revision != recorded:
        raise SettingsMismatchError(
            f"A worker has other weights at {job.model}. Make them the same."
        )
    anatomy = _held.enter_context(open_same_model(job.folder, source, options.capturing_device))
    return Capturer(anatomy, job.longest_run, manifest.captures, options.dtype, Reporter())


async def _finish(key: str) -> None:
    """Free a worker's model if it belongs to the job `key`, and not to another ingest."""

    def release() -> None:
        with _lock:
            if key in _capturers or not _capturers:
                _release()

    await asyncio.to_thread(release)  # The worker must go on answering while this waits.


def _release() -> None:
    _capturers.clear()
    # Closing restores the gradient mode of the thread that opened the model, so guard this one's.
    with torch.no_grad():
        _held.close()
