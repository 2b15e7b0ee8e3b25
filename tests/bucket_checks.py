"""Check a database in a real MinIO, which this starts on 127.0.0.1, against one on a disk.

Run it as `python tests/bucket_checks.py MINIO [CHECK...]`, where MINIO is the server's program.
With `--soak` it makes many more trials, and also times an ingest of a model from the hub.
Every writer and reader is a process of its own, forked from one that has done the imports. They
reach MinIO through a relay that counts, fails, holds or delays their requests.
"""

import argparse
import gc
import itertools
import os
import random
import re
import shutil
import signal
import socket
import socketserver
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from pathlib import Path
from statistics import median

import buckets
import crashes
import numpy as np
import pandas as pd
import tiny
import xarray as xr
from crashes import NAME, STAGES, complete

import fcdb
from fcdb.ingest.capturer import Capturer

STARTS_FROM = {"pairs": None, "texts": None, "grow": "pairs", "analyze": "pairs", "patch": "pairs"}
MORE = [*tiny.QUERIES, dict(id="more", prompt="Snow is", correct="cold", incorrect="hot")]
STAGES["grow"] = lambda db, root: db.ingest(root / "llama", MORE, **crashes.SMALL)
REFUSED = 3
OUTAGE_SECONDS = 60
TIMED_MODEL, TIMED_QUERIES = "HuggingFaceTB/SmolLM2-135M-Instruct", 40


class Bench:
    def __init__(self, root, program, endpoint):
        self.program = program
        self.root, self.endpoint, self.s3 = root, endpoint, buckets.admin(endpoint)
        self.s3.create_bucket(Bucket="checks")
        self.n_writes = {}

    def new_database(self, stage=None):
        """Return a URL, with the files of the database that a stage starts from."""
        prefix = uuid.uuid4().hex
        if start := STARTS_FROM.get(stage):
            folder = self.reference(start)
            for file in filter(Path.is_file, folder.rglob("*")):
                key = f"{prefix}/{file.relative_to(folder)}"
                self.s3.put_object(Bucket="checks", Key=key, Body=file.read_bytes())
        return f"s3://checks/{prefix}"

    def reference(self, stage):
        if not (folder := self.root / stage).exists():
            if start := STARTS_FROM[stage]:
                shutil.copytree(self.reference(start), folder)
            complete(self.run_stage, stage, folder)
        return folder

    def run_stage(self, stage, url):
        STAGES[stage](fcdb.open(url), self.root)

    def start(self, via, action, *arguments, **variables):
        """Start a process that reaches the bucket at `via`, and return its id."""
        if child := os.fork():
            return child
        code = 1
        try:
            os.environ |= buckets.environment(via, self.root / "cache") | variables
            action(*arguments)
            code = 0
        except fcdb.FcdbError as error:
            code = REFUSED if re.search("Another process", str(error)) else print(error) or 1
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(code)

    def run(self, via, action, *arguments, **variables):
        assert wait(self.start(via, action, *arguments, **variables)) == 0, arguments

    @contextmanager
    def network(self, fault=lambda *_: None):
        with buckets.serving(buckets.Network(self.endpoint)) as network:
            network.fault = fault
            yield network

    def moment(self, stage, rng):
        """Choose one of the writes that a stage makes."""
        if stage not in self.n_writes:
            with self.network() as network:
                self.run(network.url, self.run_stage, stage, self.new_database(stage))
            self.n_writes[stage] = sum(is_write(request.method) for request in network.requests)
        return rng.randrange(self.n_writes[stage])

    def compare(self, stage, url, whole):
        """What is visible must be what the disk has, within rounding, and all of it if `whole`."""
        db, expected = fcdb.open(url), fcdb.open(self.root / stage)[NAME]
        if not db.experiments and not whole:
            return
        assert db.verify(quiet=True) == []
        exp = db[NAME]
        stored = exp.states()["query"].values.tolist()
        assert not whole or stored == expected.states()["query"].values.tolist()
        assert not STARTS_FROM[stage] or len(stored) >= len(tiny.RUNNABLE)
        if stored:
            got = exp.dataset().compute()
            wanted = expected.dataset(f"query_id in {stored}").compute().sel(run=got.run)
            for name in got.data_vars:
                np.testing.assert_allclose(got[name], wanted[name], rtol=1e-4, atol=1e-5)
        tables = exp.info()["results"]
        assert not whole or tables == expected.info()["results"]
        for table in tables:
            got, wanted = (e.sql(f"from {table} order by all").df() for e in (exp, expected))
            if table == "patching" and not whole:
                wanted = wanted[wanted.query_id.isin(got.query_id)].reset_index(drop=True)
            pd.testing.assert_frame_equal(got, wanted, atol=1e-5)

    def recover(self, stage, url):
        self.compare(stage, url, whole=False)
        self.run_stage(stage, url)
        self.compare(stage, url, whole=True)

    def trials(self, n_trials):
        for seed, stage in zip(range(n_trials), itertools.cycle(STARTS_FROM)):
            self.reference(stage)
            yield stage, self.new_database(stage), random.Random(seed)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def is_write(method):
    return method not in ("GET", "HEAD")


def at_write(number, act):
    """Return a relay's fault that calls `act` at that write."""
    writes = itertools.count()
    return lambda method, _: act() if is_write(method) and next(writes) == number else None


def cluster(bench, _):
    """Two workers, each with a folder and a cache of its own, give the disk's tables and report."""
    from distributed import Client, LocalCluster

    def isolate(root):
        os.chdir(folder := tempfile.mkdtemp(dir=root))
        os.environ["FCDB_CACHE_DIR"] = folder

    def work(db, scheduler):
        options = {"name": NAME, "limit": 30, "partition_tokens": 256, "template": "raw"}
        exp = db.ingest(bench.root / "llama", **options, scheduler=scheduler, quiet=True)
        exp.analyze(scheduler=scheduler, quiet=True)
        exp.patch("mlp", where="ordinal < 4", quiet=True)
        exp.analyze(scheduler=scheduler, quiet=True)
        return exp, db.report(quiet=True).parent

    def check():
        settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=2, **settings) as workers, Client(workers) as client:
            client.run(isolate, bench.root)
            there, report = work(fcdb.open(url), workers.scheduler_address)
            here, own = work(fcdb.open(bench.root / "beside"), workers.scheduler_address)
        xr.testing.assert_identical(there.dataset().compute(), here.dataset().compute())
        tables = there.info()["results"]
        assert tables == here.info()["results"]
        for table in tables:
            frames = (e.sql(f"from {table} order by all").df() for e in (there, here))
            pd.testing.assert_frame_equal(*frames)
        files = [str(file.relative_to(own)) for file in own.glob("tables/*")]
        assert files and all((report / f).read_bytes() == (own / f).read_bytes() for f in files)
        print(f"  Equal: every array, {len(tables)} tables and {len(files)} of the report's files")

    url = bench.new_database()
    bench.run(bench.endpoint, check)


def races(bench, n_trials):
    """Of eight writers that start together, one gets the lease, whether it is free or stale."""
    from fcdb.store.folder import ExperimentFolder

    def race(url, start, finish):
        folder = ExperimentFolder(fcdb.open(url).path, NAME)
        os.read(start, 1)
        with folder.lock():
            os.read(finish, 1)

    for number in range(n_trials):
        url, (start, go), (finish, stop) = bench.new_database(), os.pipe(), os.pipe()
        if number % 2:
            key, stale = f"{url.split('/')[-1]}/.locks/{NAME}", b'{"holder": "x", "seconds": 0.5}'
            bench.s3.put_object(Bucket="checks", Key=key, Body=stale)
        racers = {
            bench.start(bench.endpoint, race, url, start, finish, FCDB_LEASE_SECONDS="9")
            for _ in range(8)
        }
        os.write(go, bytes(8))
        codes, deadline = [], time.monotonic() + 60
        while len(racers) > 1 and time.monotonic() < deadline:
            time.sleep(0.05)
            for child, status in [os.waitpid(racer, os.WNOHANG) for racer in racers]:
                if child:
                    racers.remove(child)
                    codes.append(os.waitstatus_to_exitcode(status))
        os.write(stop, bytes(8))
        assert sorted([*codes, *map(wait, racers)]) == [0] + [REFUSED] * 7
    print(f"  {n_trials} races had one winner each")


def kills(bench, n_trials):
    """A writer is killed just before or just after one of its writes reaches the bucket."""
    outcomes = Counter()
    for stage, url, rng in bench.trials(n_trials):
        child, is_after = None, rng.random() < 0.5

        def kill():
            os.kill(child, signal.SIGKILL)  # noqa: B023

        act = (lambda: kill) if is_after else (lambda: kill() or "drop")
        with bench.network(at_write(bench.moment(stage, rng), act)) as network:
            code = wait(child := bench.start(network.url, bench.run_stage, stage, url))
        assert code in (0, -signal.SIGKILL)
        bench.run(bench.endpoint, bench.recover, stage, url)
        outcomes[stage] += code != 0
    print(f"  {n_trials} trials lost nothing. Killed before finishing: {dict(outcomes)}")


def pauses(bench, n_trials):
    """A writer stops with writes on their way. They arrive during or after its successor's work."""

    def round_differently(stage, url):
        def compute(*arguments, **options):
            arrays, measured = exact(*arguments, **options)()
            return lambda: ({c: a * np.float32(1 + 1e-6) for c, a in arrays.items()}, measured)

        exact, Capturer.compute = Capturer.compute, compute
        bench.run_stage(stage, url)

    def trial(stage, url, rng):
        writes, moment = itertools.count(), bench.moment(stage, rng)
        paused, woken = threading.Event(), threading.Event()

        def hold(method, _):
            if is_write(method) and next(writes) == moment:
                os.kill(sleeper, signal.SIGSTOP)
                paused.set()
            if paused.is_set():
                woken.wait()

        def wake():
            woken.set()
            os.kill(sleeper, signal.SIGCONT)
            time.sleep(0.2)

        # The successor's first write takes the lease.
        late = at_write(1 + bench.moment(stage, rng), wake)
        with bench.network(hold) as first, bench.network(late) as second:
            sleeper = bench.start(first.url, round_differently, stage, url, FCDB_LEASE_SECONDS="2")
            assert paused.wait(120)
            try:
                bench.run(second.url, bench.run_stage, stage, url)
            finally:
                wake()
            code = wait(sleeper)
        assert code in (0, REFUSED)
        bench.run(bench.endpoint, bench.compare, stage, url, True)
        return code == REFUSED

    n_stopped = sum(trial(*arguments) for arguments in bench.trials(n_trials))
    print(f"  {n_trials} trials lost nothing. The old writer was stopped in {n_stopped}")


def faults(bench, n_trials):
    """One request in ten gets a 503, is dropped, has its answer cut, or times out."""
    counts = Counter()
    for stage, url, rng in bench.trials(n_trials):

        def fault(*_):
            if rng.random() < 0.1:  # noqa: B023
                counts[kind := rng.choice(["503", "drop", "cut", "stall"])] += 1  # noqa: B023
                return kind

        with bench.network(fault) as network:
            network.stall_seconds = 2
            settings = {"FCDB_TIMEOUT_SECONDS": "1", "FCDB_CACHE_GB": "0"}
            bench.run(network.url, bench.run_stage, stage, url, **settings)
            bench.run(network.url, bench.compare, stage, url, True, **settings)
    print(f"  {n_trials} runs finished and lost nothing, through {dict(counts)}")


def outage(bench, kind):
    """Ingest with the default settings while MinIO is out for a minute, and compare with a disk."""
    folder, address = bench.root / f"outage {kind}", buckets.free_address()
    url, log = "s3://checks/db", bench.root / f"outage {kind}.log"

    def ingest():
        network.socket.close()  # This copy of the relay's would keep the port open.
        with log.open("w") as file, redirect_stderr(file):
            bench.run_stage("pairs", url)

    def fault(method, path):
        if method == "PUT" and path.endswith("commits/000002.json") and not began.is_set():
            began.set()
            is_out.wait()
        if not began.is_set() or ended.is_set():
            return None
        return {"503": "503", "cut": "cut", "killed": "drop"}.get(kind)

    began, is_out, ended = threading.Event(), threading.Event(), threading.Event()
    with ExitStack() as relay, ExitStack() as running:
        server = running.enter_context(buckets.minio_process(bench.program, folder, address))
        (s3 := buckets.admin(f"http://{address}")).create_bucket(Bucket="checks")
        network = relay.enter_context(buckets.serving(buckets.Network(f"http://{address}")))
        network.fault = fault
        writer = bench.start(network.url, ingest)
        assert began.wait(120), "The ingest did not reach its third commit."
        start = time.monotonic()
        if kind == "killed":  # The relay stops listening too, so connections are refused.
            running.close()
            relay.close()
        elif kind == "frozen":
            server.send_signal(signal.SIGSTOP)
        is_out.set()
        time.sleep(OUTAGE_SECONDS)
        assert os.waitpid(writer, os.WNOHANG) == (0, 0), "The ingest ended during the outage."
        if kind == "killed":
            running.enter_context(buckets.minio_process(bench.program, folder, address))
            relay.enter_context(
                buckets.serving(buckets.Network(f"http://{address}", network.server_port))
            )
        elif kind == "frozen":
            server.send_signal(signal.SIGCONT)
        ended.set()
        end = time.monotonic()
        assert wait(writer) == 0
        finish = time.monotonic()

        def compare():
            there, here = fcdb.open(url), fcdb.open(bench.reference("pairs"))
            xr.testing.assert_identical(*(db[NAME].dataset().compute() for db in (there, here)))
            bench.compare("pairs", url, whole=True)

        bench.run(f"http://{address}", compare, FCDB_CACHE_GB="0")
        n_commits = s3.list_objects_v2(Bucket="checks", Prefix=f"db/{NAME}/commits/")["KeyCount"]
    notices = log.read_text().splitlines()
    assert "Waiting for up to" in notices[0] and "answering again" in notices[-1], notices
    print(
        f"  Outage, {kind}: out for {end - start:.0f} s, finished {finish - end:.1f} s later, and "
        f"all {n_commits} partitions equal the disk's. It said: {notices[0]}"
    )


@contextmanager
def outages(bench):
    """Run each kind of outage on a MinIO of its own, while the other checks go on."""
    bench.reference("pairs")
    kinds = ("killed", "frozen", "503", "cut")
    children = [bench.start(bench.endpoint, outage, bench, kind) for kind in kinds]
    try:
        yield
    finally:
        codes = [wait(child) for child in children]
    assert not any(codes), dict(zip(kinds, codes, strict=True))


def counts(bench, _):
    """Requests and bytes at the server, for a new process with an empty cache."""

    def measure(action, cache):
        with bench.network() as network:
            bench.run(network.url, action, FCDB_CACHE_DIR=str(bench.root / cache))
        return len(network.requests), sum(request.n_bytes for request in network.requests)

    def ingest(model, texts, **options):
        fcdb.open(url).ingest(bench.root / model, texts, name=NAME, quiet=True, **options)

    def n_stored(folder):
        pages = bench.s3.get_paginator("list_objects_v2").paginate(
            Bucket="checks", Prefix=f"{url.split('/')[-1]}/{NAME}/{folder}/"
        )
        return [entry["Size"] for page in pages for entry in page["Contents"]]

    rng, words = random.Random(0), " ".join(query["prompt"] for query in tiny.QUERIES).split()
    texts = [" ".join(rng.choices(words, k=rng.randrange(8, 40))) for _ in range(1000)]
    url = bench.new_database()
    # A partition for each text, with three shards, as it has for pairs.
    three = dict(sites="resid,attn_out,mlp_out", layers=[1], max_tokens=8, partition_tokens=8)
    bench.run(bench.endpoint, lambda: ingest("llama", texts, **three))
    assert len(n_stored("commits")) == 1000
    opening = {"states()": lambda exp: exp.states(), "info()": lambda exp: exp.info()}
    for name, look in opening.items():
        n_requests, _ = measure(lambda: look(fcdb.open(url)[NAME]), name)  # noqa: B023
        print(f"  Opening 1,000 partitions, as far as {name}: {n_requests} requests")
        assert n_requests <= 20

    url = bench.new_database()
    complete(lambda: tiny.save(bench.root / "wide", *tiny.make_model(hidden_size=512)))
    bench.run(bench.endpoint, lambda: ingest("wide", texts, partition_tokens=4096))
    shards = n_stored("activations.zarr/hidden/c")
    layer = sum(shards) / (tiny.SIZES["num_hidden_layers"] + 1)
    for turn, most in (("first", 1.2), ("second", 0.01)):
        n_requests, moved = measure(lambda: fcdb.open(url)[NAME].token_states(2).values, "layer")
        print(
            f"  The {turn} read of a layer of {layer / 1e6:.0f} MB in {len(shards)} shards: "
            f"{n_requests} requests, {moved / layer:.3f} times its bytes"
        )
        assert moved <= most * layer


class Delay(socketserver.BaseRequestHandler):
    """It holds each request back, and copies bytes in the kernel so as to take little CPU."""

    def handle(self):
        with socket.create_connection(self.server.upstream) as upstream:
            self.is_answered = True
            answers = threading.Thread(target=self.pass_on, args=(upstream, self.request))
            answers.start()
            self.pass_on(self.request, upstream)
            answers.join()

    def pass_on(self, source, target):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        out, into = os.pipe()
        with suppress(OSError):
            while size := os.splice(source.fileno(), into, 2**16):
                if source is self.request and self.is_answered:
                    time.sleep(0.05)
                self.is_answered = source is not self.request
                while size:
                    size -= os.splice(out, target.fileno(), size)
            target.shutdown(socket.SHUT_WR)
        os.close(out), os.close(into)


def latency(bench, n_trials):
    """Built-in queries through SmolLM2-135M, to a disk and to MinIO with 50 ms added.

    MinIO hashes every byte on this machine, as a real bucket would not. So the model gets first
    all cores but one, and then all of them.
    """

    def ingest(url, n_threads):
        import torch

        torch.set_num_threads(n_threads)
        start, cpu = time.perf_counter(), time.process_time()
        exp = fcdb.open(url).ingest(TIMED_MODEL, limit=TIMED_QUERIES, quiet=True)
        taken = time.perf_counter() - start, time.process_time() - cpu
        np.save(bench.root / "taken", [*taken, exp.info()["bytes"] / 1e6])
        fcdb.open(url).remove(exp.name)

    def compare(n_threads):
        times = {"disk": [], "bucket": []}
        for _, place in itertools.product(range(n_trials), times):
            url = bench.new_database() if place == "bucket" else bench.root / uuid.uuid4().hex
            bench.run(f"http://127.0.0.1:{relay.server_address[1]}", ingest, url, n_threads)
            wall, cpu, size = np.load(bench.root / "taken.npy")
            print(f"  {place}: {wall:.1f} s, {cpu:.1f} s of fcdb's CPU, {size:.0f} MB", flush=True)
            times[place].append(wall)
        share = median(times["disk"]) / median(times["bucket"])
        print(f"  With {n_threads} of {os.cpu_count()} cores, it keeps {share:.0%}", flush=True)

    relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Delay)
    relay.upstream, relay.daemon_threads = tuple(bench.endpoint[7:].split(":")), True
    relay.socket.listen(128)
    with buckets.serving(relay):
        for n_threads in sorted({max(os.cpu_count() - 1, 1), os.cpu_count()}):
            compare(n_threads)


# The number of trials by default, and with --soak.
CHECKS = {
    cluster: (1, 1),
    races: (2, 10),
    kills: (5, 100),
    pauses: (5, 30),
    faults: (2, 10),
    counts: (1, 1),
    latency: (0, 1),
}


def main(program, checks, trials, soak):
    for name in filter(buckets.is_provider_variable, list(os.environ)):
        del os.environ[name]
    with tempfile.TemporaryDirectory() as root, buckets.minio(program) as endpoint:
        bench = Bench(Path(root), program, endpoint)
        gc.freeze()
        complete(lambda: tiny.save(bench.root / "llama", *tiny.make_model()))
        with outages(bench) if not checks or "outages" in checks else ExitStack():
            for check, (n_quick, n_soak) in CHECKS.items():
                n_trials = n_soak if soak else n_quick
                if check.__name__ in checks or (n_trials and not checks):
                    print(f"{check.__name__}: {check.__doc__}", flush=True)
                    start = time.monotonic()
                    check(bench, trials or n_trials or n_soak)
                    print(f"  It took {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", metavar="MINIO")
    names = ["outages", *(check.__name__ for check in CHECKS)]
    parser.add_argument("checks", nargs="*", help=", ".join(names))
    parser.add_argument("--soak", action="store_true")
    parser.add_argument("--trials", type=int)
    if unknown := set((arguments := parser.parse_args()).checks) - set(names):
        parser.error(f"There is no check {unknown.pop()!r}.")
    main(**vars(arguments))
