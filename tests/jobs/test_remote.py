import os
import signal
import time
import uuid

import numpy as np
import pytest
import torch

from outlast import InputError
from outlast.jobs.digest import own_source
from outlast.jobs.jobs import Jobs

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    own_source.cache_clear()
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            worker_dashboard_address=None,
            # The scheduler's health routes need a port even without a dashboard.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def run(jobs, before_task=lambda task: None):
    def prepare(model):
        return model, uuid.uuid4().int % 2**62

    def work(state, task):
        model, copy = state
        model.weight.data[0] = task
        before_task(task)
        time.sleep(0.02)  # Time for a second thread to spoil the model, were it let in.
        return {"y": model(torch.rand(3)).detach().numpy(), "pid": os.getpid(), "copy": copy}

    torch.manual_seed(0)
    with jobs.start(prepare, torch.nn.Linear(3, 2), {}) as pool:
        results = pool.map(work, range(12), "First") + pool.map(work, range(12, 24), "Second")
    return {name: np.array([result[name] for result in results]) for name in results[0]}


def test_each_worker_prepares_once_and_agrees_with_a_local_run(client):
    remote = run(Jobs(scheduler=client.scheduler.address))
    np.testing.assert_array_equal(remote["y"], run(Jobs(1))["y"])
    assert os.getpid() not in remote["pid"]
    assert len(set(remote["pid"])) == len(set(remote["copy"])) == 2
    assert not [name for name in client.cluster.scheduler.worker_plugins if name.startswith("outlast")]


def test_a_job_outlasts_an_equal_one_on_the_same_scheduler(client):
    def negated(pool):
        return [int(result["y"]) for result in pool.map(lambda one, x: {"y": -one * x}, [1, 2], "Testing")]

    with Jobs(scheduler=client).start(abs, 1, {}) as longer:
        assert negated(longer) == [-1, -2]
        with Jobs(scheduler=client.scheduler.address).start(abs, 1, {}) as shorter:
            assert negated(shorter) == [-1, -2]
        assert negated(longer) == [-1, -2]


def test_what_a_killed_job_left_is_cleared_by_the_next(client):
    client.register_plugin(distributed.WorkerPlugin(), name="outlast Client-gone 1")
    run(Jobs(scheduler=client))
    assert not [name for name in client.cluster.scheduler.worker_plugins if name.startswith("outlast")]


def test_a_tasks_error_reaches_the_caller(client):
    def refuse(task):
        raise InputError("No good.")

    with pytest.raises(InputError, match="No good"):
        run(Jobs(scheduler=client), refuse)


@pytest.mark.parametrize("address", ["tpc://127.0.0.1:1", "127.0.0.1", "127.0.0.1:port"])
def test_a_mistyped_address_is_refused(address):
    with pytest.raises(InputError, match="Cannot reach"):
        run(Jobs(scheduler=address))


def test_workers_with_other_code_are_refused(client, monkeypatch):
    monkeypatch.setattr("outlast.jobs.remote.own_source", lambda: "another release")
    with pytest.raises(InputError, match="other code"):
        run(Jobs(scheduler=client))


def test_a_worker_killed_in_mid_run_changes_nothing(client, tmp_path):
    killed = tmp_path / "killed"

    def kill_once(task):
        if task == 7 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    remote = run(Jobs(scheduler=client, folder=tmp_path / "kept"), kill_once)
    assert killed.exists()
    assert len(list(tmp_path.rglob("*.npz"))) == 24
    np.testing.assert_array_equal(remote["y"], run(Jobs(1))["y"])
