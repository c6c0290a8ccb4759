import threading

import cloudpickle
import pytest

from outlast.jobs import local


@pytest.fixture(autouse=True)
def _tests_travel_by_value(request):
    """No other process can import a test's module."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture
def away(monkeypatch):
    """Leave every task to the other processes, which a short job would otherwise not wait for."""
    share, take, shared = local.Local._share, local._PendingCalls.take, []

    def share_all(self, round_):
        share(self, round_)
        shared.append((self, round_))

    def take_unless_shared(round_):
        is_shared = any(each is round_ and runner._helpers for runner, each in shared)
        return None if is_shared and threading.current_thread() is threading.main_thread() else take(round_)

    monkeypatch.setattr(local, "_HEAD_START", 0)
    monkeypatch.setattr(local.Local, "_share", share_all)
    monkeypatch.setattr(local._PendingCalls, "take", take_unless_shared)
