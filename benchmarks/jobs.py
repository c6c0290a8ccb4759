"""Long runs: what a second worker gains, and what kills cost.

python benchmarks/jobs.py workers     threads and processes on small operations (1 min)
python benchmarks/jobs.py short       what default `Jobs` cost a script whose job is short (1 min)
python benchmarks/jobs.py scale       `outlast lifetime` with one worker and with two (3 min)
python benchmarks/jobs.py kills       twenty kills at random moments, against an unbroken run (5 min)
"""

import contextlib
import multiprocessing
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import nn

from outlast.jobs.jobs import Jobs

OUTLAST = str(Path(sys.executable).with_name("outlast"))


def small_operations(_, task):
    torch.set_num_threads(1)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), torch.randn(64, 64)
    for _ in range(3000):
        model(x).square().mean().backward()
    return {"own_bytes": psutil.Process().memory_full_info().uss}


def workers():
    tasks = range(8)

    def through(executor):
        with executor:
            return list(executor.map(small_operations, tasks, tasks))

    def through_jobs(count):
        with Jobs(count).start(lambda shared: shared, None, {}) as pool:
            return pool.map(small_operations, tasks, "")

    ways = {
        "one process": lambda: through_jobs(1),
        "two threads": lambda: through(ThreadPoolExecutor(2)),
        "two spawned processes": lambda: through(
            ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
        ),
        "Jobs(workers=2)": lambda: through_jobs(2),
    }
    small_operations(None, None)
    for name, way in ways.items():
        seconds = []
        for _ in range(3):
            started = time.perf_counter()
            own_bytes = way()[-1]["own_bytes"]
            seconds.append(time.perf_counter() - started)
        print(f"{name:22} {min(seconds):.2f} to {max(seconds):.2f} s, {own_bytes / 1e6:.0f} MB a worker")


SHORT = """
import sys, time
from outlast.jobs.jobs import Jobs

def spin(_, seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
    return {}

with Jobs(int(sys.argv[1])).start(str, None, {}) as pool:
    pool.map(spin, [0.1] * int(sys.argv[2]), "")
"""


def short():
    for tasks in (2, 10, 20, 50):
        for count in (1, 2):
            started = time.perf_counter()
            subprocess.run([sys.executable, "-c", SHORT, str(count), str(tasks)], check=True)
            print(f"{tasks / 10} s of work, {count} workers: {time.perf_counter() - started:.2f} s in all")


def lifetime(folder, *options):
    command = [OUTLAST, "lifetime", "--out", str(folder), *options]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def answer(folder):
    """Every file of a result: JSON, tables, plots and page."""
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name[0] != "."
    }


def scale(runs="80"):
    with tempfile.TemporaryDirectory() as scratch:
        seconds = {}
        for count in ("1", "2"):
            started, peak = time.perf_counter(), 0
            process = lifetime(Path(scratch, count), "--runs", runs, "--workers", count)
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children()]))
                with contextlib.suppress(psutil.TimeoutExpired):
                    process.wait(1)
            seconds[count] = time.perf_counter() - started
            print(f"--workers {count}: {seconds[count]:.1f} s, {peak / 1e6:.0f} MB in all processes")
        one, two = answer(Path(scratch, "1")), answer(Path(scratch, "2"))
        print(f"{seconds['1'] / seconds['2']:.2f} times as fast; {len(one)} files, identical: {one == two}")


def kills(runs="96", count=20):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would pass on ignoring it.
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        lifetime(unbroken, "--runs", runs).wait()
        total = len(list(unbroken.rglob("*.npz")))
        rng, kept, lost, orphans = random.Random(0), {}, set(), 0

        def take_stock():
            now = {path: path.stat().st_mtime_ns for path in broken.rglob("*.npz")}
            lost.update(path for path in kept if now.get(path) != kept[path])
            kept.update(now)

        # Waiting for a random share of the tasks first spreads the kills over the whole job.
        for finished in sorted(rng.randint(0, total) for _ in range(count)):
            process = lifetime(broken, "--runs", runs)
            while len(list(broken.rglob("*.npz"))) < finished and process.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 4))
            if process.poll() is not None:
                print("ended before the kill")
                continue
            children, how = process.children(), rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT])
            process.send_signal(how)
            process.wait()
            _, alive = psutil.wait_procs(children, timeout=2)
            orphans += sum(child.status() != psutil.STATUS_ZOMBIE for child in alive)
            take_stock()
            print(f"{how.name} with {len(kept)} of {total} tasks done")
        lifetime(broken, "--runs", runs).wait()
        take_stock()
        print(f"finished tasks lost or run again: {len(lost)}; workers left behind: {orphans}")
        print(f"{len(answer(unbroken))} files, same as unbroken: {answer(broken) == answer(unbroken)}")


if __name__ == "__main__":
    {"workers": workers, "short": short, "scale": scale, "kills": kills}[sys.argv[1]](*sys.argv[2:])
