import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the suite runs a worker on each core
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.garbage import collect_rarely, freeze_live_objects
from tests.support.workspace import Workspace

collect_rarely()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def unsynced():
    """No test can see a flush to the disk, and many would wait for it. The processes that they start do flush."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    freeze_live_objects()


@pytest.fixture(scope="module", autouse=True)
def own_environment():
    """Tests that join a process group themselves leave LOCAL_RANK set, which other files' launchers must not get."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def module_workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("module"))


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("PRETRAIN_SHARED"):
        pytest.skip("PRETRAIN_SHARED does not name the folder of real corpora and samples")
    return Path(os.environ["PRETRAIN_SHARED"]).absolute()
