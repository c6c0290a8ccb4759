import copy
import errno
import importlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from outlast import InputError, memory_limits, sweep
from outlast.jobs.jobs import Jobs
from outlast.jobs.store import read_result, write_result

pytestmark = pytest.mark.filterwarnings("error:This job runs on one core")


def job():
    """Local functions and a local class, as in a notebook: no worker can import them."""

    class Network(nn.Linear):
        def forward(self, x):
            return torch.dropout(super().forward(x), 0.5, train=True)

    def prepare(shared):
        return shared

    def work(state, task):
        model, x = state
        model.weight.data[0] = task
        return {"y": model(x).detach().numpy(), "pid": os.getpid(), "threads": torch.get_num_threads()}

    torch.manual_seed(0)
    return prepare, (Network(4, 3), torch.randn(5, 4)), work


def run(jobs, tasks=range(6), settings=None, edit=lambda shared: None):
    prepare, shared, work = job()
    edit(shared)
    with jobs.start(prepare, shared, settings or {}) as pool:
        return pool.map(work, tasks, "Testing")


def column(results, name):
    return np.array([result[name] for result in results])


def identity(shared):
    return shared


def pids(jobs):
    return set(column(run(jobs), "pid").tolist())


@pytest.mark.usefixtures("away")
def test_results_do_not_depend_on_the_workers():
    one, three = run(Jobs(1)), run(Jobs(3))
    assert set(column(one, "pid")) == {os.getpid()}
    assert os.getpid() not in column(three, "pid")
    assert set(column(one + three, "threads")) == {1}
    np.testing.assert_array_equal(column(one, "y"), column(three, "y"))


def test_every_task_of_every_round_draws_its_own_numbers():
    with Jobs(1).start(identity, None, {}) as pool:
        rounds = [pool.map(lambda *_: {"drawn": torch.rand(()).item()}, [0] * 3, "Testing") for _ in range(2)]
    assert len(set(column(rounds[0] + rounds[1], "drawn").tolist())) == 6


def test_the_caller_does_not_wait_for_a_worker_that_is_not_ready(tmp_path):
    caller, preparing = os.getpid(), tmp_path / "preparing"

    def prepare(_):
        if os.getpid() != caller:
            preparing.touch()
            time.sleep(3600)

    def work(*_):
        wait_until(preparing.exists)
        return {"pid": os.getpid()}

    with Jobs(2).start(prepare, np.zeros(10**6), {}) as pool:
        assert set(column(pool.map(work, range(4), "Testing"), "pid")) == {caller}


def test_the_caller_and_a_worker_run_tasks_at_once(tmp_path):
    def meet(_, task):
        (tmp_path / str(task)).touch()
        wait_until((tmp_path / str(1 - task)).exists)
        return {"pid": os.getpid()}

    with Jobs(2).start(identity, None, {}) as pool:
        assert len(set(column(pool.map(meet, [0, 1], "Testing"), "pid")) - {os.getpid()}) == 1


@pytest.mark.usefixtures("away")
def test_workers_and_kept_results_follow_autocast_and_the_default_dtype(tmp_path):
    def products(jobs):
        with jobs.start(identity, torch.full([1, 1], 1.001, dtype=torch.float32), {}) as pool:
            results = pool.map(
                lambda x, _: {"product": (x @ x).item(), "bytes": torch.ones(1).itemsize}, [0, 1], "Testing"
            )
        return round(float(results[1]["product"]), 3), int(results[1]["bytes"])

    jobs = Jobs(2, folder=tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        assert products(jobs) == (1, 4)
    torch.set_default_dtype(torch.float64)
    try:
        assert products(jobs) == (1.002, 8)
    finally:
        torch.set_default_dtype(torch.float32)
    assert products(jobs) == (1.002, 4)


@pytest.mark.usefixtures("away")
def test_a_reused_worker_follows_the_callers_environment(monkeypatch):
    jobs = Jobs(2)
    for gain in "12":
        monkeypatch.setenv("GAIN", gain)
        with jobs.start(lambda _: int(os.environ["GAIN"]), None, {}) as pool:
            assert pool.map(lambda gain, _: {"gain": gain}, [0, 1], "Testing")[1]["gain"] == int(gain)


@pytest.mark.usefixtures("away")
def test_a_worker_that_idled_out_is_replaced(monkeypatch):
    monkeypatch.setattr("outlast.jobs.processes._IDLE_SECONDS", 1)
    with Jobs(2).start(identity, 7, {}) as pool:
        first = pool.map(lambda *_: {"pid": os.getpid()}, [0, 1], "Testing")
        wait_until(lambda: is_gone(int(first[1]["pid"])))
        assert column(pool.map(lambda state, _: {"state": state}, [0, 1], "Again"), "state").tolist() == [
            7,
            7,
        ]


@pytest.mark.usefixtures("away")
def test_a_value_set_in_the_users_module_is_not_lost_in_a_worker(tmp_path, monkeypatch):
    (tmp_path / "my_settings.py").write_text("GAIN = 1\ndef work(_, task): return {'y': task * GAIN}")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("my_settings")
    settings.GAIN = 5
    with pytest.warns(RuntimeWarning, match="other code or values"), Jobs(2).start(identity, 0, {}) as pool:
        assert column(pool.map(settings.work, [1, 2], "Testing"), "y").tolist() == [5, 10]


def test_a_model_that_owns_threads_runs_in_the_caller():
    with ThreadPoolExecutor(1) as threads, Jobs(2).start(identity, threads, {}, copy=False) as pool:
        with pytest.warns(RuntimeWarning, match="one core.*cannot pickle"):
            results = pool.map(lambda own, task: {"y": own.submit(abs, task).result()}, [-1, -2], "Testing")
        assert column(results, "y").tolist() == [1, 2]


def test_a_single_task_runs_in_this_process():
    assert column(run(Jobs(2), [0]), "pid") == os.getpid()


def test_a_job_may_do_without_its_copy():
    model = nn.Linear(2, 2)
    with Jobs(1).start(identity, model, {}, copy=False) as pool:
        assert pool.state is model


def test_the_callers_model_generator_and_threads_are_untouched():
    prepare, (model, x), work = job()
    weight, generator, threads = model.weight.clone(), torch.get_rng_state(), torch.get_num_threads()
    torch.set_num_threads(2)
    with Jobs(1).start(prepare, (model, x), {}) as pool:
        pool.map(work, [7, 8], "Testing")
        assert pool.state[1] is x, "the data was copied"
    assert torch.get_num_threads() == 2
    torch.set_num_threads(threads)
    assert torch.equal(model.weight, weight)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.usefixtures("away")
def test_jobs_share_workers_which_end_with_their_owner():
    jobs = Jobs(2)
    (pid,) = pids(jobs) | pids(jobs)
    assert copy.deepcopy(jobs) == jobs
    del jobs
    wait_until(lambda: is_gone(pid), seconds=20)  # Sooner than it would idle out.


@pytest.mark.usefixtures("away")
def test_a_tasks_error_reaches_the_caller_without_waiting_for_the_others():
    def work(_, task):
        if task == 0:
            raise InputError("No good.")
        time.sleep(3600)

    with pytest.raises(InputError, match="No good"), Jobs(3).start(identity, None, {}) as pool:
        pool.map(work, range(4), "Testing")


@pytest.mark.usefixtures("away")
def test_a_dead_worker_is_an_error_and_not_a_hang():
    with pytest.raises(ChildProcessError, match="fewer workers"), Jobs(2).start(identity, None, {}) as pool:
        pool.map(lambda *_: os._exit(1), range(4), "Testing")


def test_finished_tasks_are_not_run_again(tmp_path):
    first = run(Jobs(1, folder=tmp_path), range(3))
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.npz")}
    resumed = run(Jobs(2, folder=tmp_path))
    assert len(written) == len(first)
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in written.items())
    np.testing.assert_array_equal(column(resumed, "y"), column(run(Jobs(1)), "y"))


@pytest.mark.parametrize(
    "change",
    [
        {"settings": {"seed": 1}},
        {"edit": lambda shared: shared[0].bias.data.add_(1)},
        {"edit": lambda shared: shared[1].add_(1)},
    ],
    ids=["settings", "weights", "data"],
)
def test_other_jobs_never_mix(tmp_path, change):
    run(Jobs(1, folder=tmp_path))
    other = run(Jobs(1, folder=tmp_path), **change)
    assert len(list(tmp_path.rglob("*.npz"))) == 12
    np.testing.assert_array_equal(column(other, "y"), column(run(Jobs(1), **change), "y"))


def test_a_change_that_shows_only_in_the_models_outputs_starts_afresh(tmp_path, monkeypatch):
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x - float(os.environ["SHIFT"]))

    model, x = Shifted(4, 3), torch.randn(100, 4)
    for shift in "02":
        monkeypatch.setenv("SHIFT", shift)
        kept = sweep(model, x, "dead", runs=4, jobs=Jobs(1, folder=tmp_path))
        assert kept.to_json() == sweep(model, x, "dead", runs=4, jobs=Jobs(1)).to_json()
    assert len(list(tmp_path.iterdir())) == 2


def test_a_damaged_result_is_computed_again(tmp_path):
    whole = run(Jobs(1, folder=tmp_path))
    empty, cut, flipped, *_ = tmp_path.rglob("*.npz")
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[200] ^= 1
    flipped.write_bytes(content)
    np.testing.assert_array_equal(column(run(Jobs(1, folder=tmp_path)), "y"), column(whole, "y"))


def test_no_flipped_bit_in_a_stored_result_goes_unseen(tmp_path):
    write_result(path := tmp_path / "result.npz", {"long": np.arange(1000.0), "short": np.ones(3)})
    whole = path.read_bytes()
    assert read_result(path)["long"].tolist() == list(range(1000))
    for place in range(-300, 200):
        content = bytearray(whole)
        content[place] ^= 1
        path.write_bytes(content)
        assert read_result(path) is None


def test_a_full_disk_leaves_only_whole_results(tmp_path, monkeypatch):
    def fsync(_):
        if len(list(tmp_path.rglob("*.npz"))) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"No space left.*npz"):
        run(Jobs(1, folder=tmp_path))
    monkeypatch.undo()
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".npz"] * 2
    np.testing.assert_array_equal(column(run(Jobs(1, folder=tmp_path)), "y"), column(run(Jobs(1)), "y"))


SCRIPT = """
import os, pathlib, sys, time, torch
from outlast.jobs.jobs import Jobs

class Network(torch.nn.Linear):
    pass

def work(model, task):
    with open("started", "a") as log:
        print(task, os.getpid(), file=log)
    while task >= 3 and not pathlib.Path("go").exists():
        time.sleep(0.01)
    return {"y": model(torch.ones(1) * task).item()}

model = Network(1, 1, bias=False)
model.weight.data[:] = 2
with Jobs(2, folder="kept").start(lambda model: model, model, {}) as pool:
    print([float(result["y"]) for result in pool.map(work, range(6), "Testing")])
"""


def wait_until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
def test_a_killed_script_leaves_no_workers_and_resumes(tmp_path, how):
    (tmp_path / "script.py").write_text(SCRIPT)
    command, log = [sys.executable, "script.py"], tmp_path / "started"

    def restore_ctrl_c():  # A shell turns it off for jobs in the background.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.DEVNULL, preexec_fn=restore_ctrl_c
    ) as process:
        try:
            wait_until(lambda: log.exists() and len(log.read_text().splitlines()) == 5)  # Two are held up.
            children = psutil.Process(process.pid).children()
        finally:
            process.send_signal(getattr(signal, how))
    wait_until(lambda: all(is_gone(child.pid) for child in children), seconds=20)
    log.unlink()
    (tmp_path / "go").touch()
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[0.0, 2.0, 4.0, 6.0, 8.0, 10.0]\n"
    assert sorted(log.read_text().split()[::2]) == ["3", "4", "5"]


def test_a_job_too_large_is_refused_before_it_is_prepared():
    with pytest.raises(InputError, match=r"about 1\.0 PB of memory; the limit is the [\d.]+ [MGT]B"):
        Jobs().start(pytest.fail, None, {}, worker_bytes=10**15).__enter__()


@pytest.mark.usefixtures("away")
def test_fewer_workers_start_where_more_would_not_fit():
    with Jobs(2).start(identity, None, {}, worker_bytes=memory_limits.memory_limit() * 2 // 3) as pool:
        assert set(column(pool.map(lambda *_: {"pid": os.getpid()}, range(4), "Testing"), "pid")) == {
            os.getpid()
        }


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/batch/job", "batch/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_containers_cap_is_the_limit(tmp_path, monkeypatch, membership, file):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(memory_limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory_limits, "_MEMBERSHIP", tmp_path / "cgroup")
    assert memory_limits.memory_limit() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(("kind", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_ulimit_is_the_limit(kind, used):
    process, kind = psutil.Process(), getattr(psutil, kind)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), used) + 200_000_000, before[1]))
    try:
        limit = memory_limits.memory_limit()
    finally:
        process.rlimit(kind, before)
    assert limit == pytest.approx(200_000_000, rel=0.05)


def test_a_gpus_memory_is_the_limit_for_what_lies_on_it(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (50_000_000, 10**9))
    monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda _: 30_000_000)
    monkeypatch.setattr(torch.accelerator, "memory_allocated", lambda _: 20_000_000)
    monkeypatch.setattr("outlast.jobs.worker.Worker.accelerators", {torch.device("cuda:1")})
    with pytest.raises(InputError, match=r"60\.0 MB that is free on cuda:1"):
        Jobs().start(pytest.fail, None, {}, worker_bytes=70_000_000).__enter__()


def test_progress_goes_to_standard_error(capsys):
    run(Jobs(1, progress=True))
    printed = capsys.readouterr()
    assert not printed.out
    assert "Testing: 0 of 6" in printed.err


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2, "scheduler": "tcp://127.0.0.1:1"}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="workers"):
        Jobs(**options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_a_gpu_stays_in_this_process():
    prepare, (model, x), _ = job()
    with Jobs().start(prepare, (model.cuda(), x.cuda()), {}) as pool:
        results = pool.map(
            lambda state, _: {"pid": os.getpid(), "gpu": state[1].is_cuda}, range(40), "Testing"
        )
    assert set(column(results, "pid")) == {os.getpid()}
    assert column(results, "gpu").all()
