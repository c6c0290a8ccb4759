import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from outlast import InputError, capacity
from outlast.jobs import local
from outlast.jobs.jobs import Jobs
from outlast.jobs.store import Store

forks = pytest.mark.skipif(not local.can_fork(), reason="workers are not forked here")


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


@forks
def test_results_do_not_depend_on_the_workers():
    one, three = run(Jobs(1)), run(Jobs(3))
    assert set(column(one, "pid")) == {os.getpid()}
    assert os.getpid() not in column(three, "pid")
    assert set(column(one + three, "threads")) == {1}
    np.testing.assert_array_equal(column(one, "y"), column(three, "y"))
    assert len({(y == 0).tobytes() for y in column(one, "y")}) > 1, "tasks drew the same random numbers"


@forks
def test_forking_is_safe_after_the_caller_has_used_its_threads():
    def work(model, task):
        return {"y": model(torch.ones(16, 8, 64, 64) * task).sum().item()}

    model, threads = nn.Conv2d(8, 8, 3), torch.get_num_threads()
    torch.set_num_threads(2)
    expected = [work(model, task)["y"] for task in range(4)]
    with Jobs(2).start(identity, model, {}) as pool:
        results = pool.map(work, range(4), "Testing")
    torch.set_num_threads(threads)
    np.testing.assert_allclose(column(results, "y"), expected, rtol=1e-3)


def test_spawned_workers_need_no_importable_code(monkeypatch):
    monkeypatch.setattr(local, "can_fork", lambda: False)
    monkeypatch.setattr(local.Local, "_is_quicker_here", lambda *_: False)
    spawned = run(Jobs(2), [4])
    monkeypatch.undo()
    assert os.getpid() not in column(spawned, "pid")
    np.testing.assert_array_equal(column(spawned, "y"), column(run(Jobs(1), [4]), "y"))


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


@forks
def test_rounds_share_workers_which_end_with_the_job():
    prepare, shared, work = job()
    with Jobs(2).start(prepare, shared, {}) as pool:
        pids = {int(result["pid"]) for _ in range(3) for result in pool.map(work, range(4), "Testing")}
    assert len(pids) <= 2
    assert not any(map(psutil.pid_exists, pids))


@forks
def test_a_tasks_error_reaches_the_caller_without_waiting_for_the_others():
    def work(_, task):
        if task == 0:
            raise InputError("No good.")
        time.sleep(3600)

    with pytest.raises(InputError, match="No good"), Jobs(2).start(identity, None, {}) as pool:
        pool.map(work, range(4), "Testing")


@forks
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
    store = Store(tmp_path, "job")
    store.put("task", {"long": np.arange(1000.0), "short": np.ones(3)})
    (path,) = tmp_path.rglob("*.npz")
    whole = path.read_bytes()
    assert store.get("task")["long"].tolist() == list(range(1000))
    for place in range(-300, 200):
        content = bytearray(whole)
        content[place] ^= 1
        path.write_bytes(content)
        assert store.get("task") is None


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


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@forks
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
def test_a_killed_script_leaves_no_workers_and_resumes(tmp_path, how):
    (tmp_path / "script.py").write_text(SCRIPT)
    command, log = [sys.executable, "script.py"], tmp_path / "started"

    def restore_ctrl_c():  # A shell turns it off for jobs in the background.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.DEVNULL, preexec_fn=restore_ctrl_c
    ) as process:
        wait_until(lambda: len(list(tmp_path.rglob("*.npz"))) == 3)
        process.send_signal(getattr(signal, how))
    wait_until(lambda: all(is_gone(int(pid)) for pid in log.read_text().split()[1::2]))
    log.unlink()
    (tmp_path / "go").touch()
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[0.0, 2.0, 4.0, 6.0, 8.0, 10.0]\n"
    assert sorted(log.read_text().split()[::2]) == ["3", "4", "5"]


def test_a_job_too_large_is_refused_before_it_is_prepared():
    with pytest.raises(InputError, match=r"about 1\.0 PB of memory; the limit is the [\d.]+ [MGT]B"):
        Jobs().start(pytest.fail, None, {}, worker_bytes=10**15).__enter__()


def test_fewer_workers_start_where_more_would_not_fit():
    with Jobs(2).start(identity, None, {}, worker_bytes=capacity.memory_limit() * 2 // 3) as pool:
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
    monkeypatch.setattr(capacity, "_GROUPS", tmp_path)
    monkeypatch.setattr(capacity, "_MEMBERSHIP", tmp_path / "cgroup")
    assert capacity.memory_limit() == 0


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
