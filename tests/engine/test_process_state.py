"""A run leaves the calling process as it was."""

import ctypes
import gc
import logging
import os
import platform
import random
import signal
import sys
import threading
import warnings
from functools import partial

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import pretrain
from pretrain import distributed
from pretrain.engine.process_state import preserved_process
from tests.support.processes import Job
from tests.support.workspace import engine_json

pytestmark = pytest.mark.slow


def snapshot():
    for thread in threading.enumerate():
        if thread.name.startswith("checkpoint"):  # it has been told to end, but nothing waits for it
            thread.join(10)
    loggers = map(logging.getLogger, ["", "pretrain", "transformers"])
    return {
        "environment": dict(os.environ),
        "threads": (torch.get_num_threads(), [thread.name for thread in threading.enumerate()]),
        "rng": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "functional": dict(vars(torch.nn.functional)),
        "loggers": [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        "warnings": list(warnings.filters),
        "hooks": (sys.excepthook, [signal.getsignal(number) for number in signal.Signals]),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.backends.cuda.cudnn_sdp_enabled()),
        "compiler": (torch._dynamo.config.recompile_limit, torch.distributions.Distribution._validate_args),
    }


class Interrupt(pretrain.Callback):
    def on_log(self, metrics):
        raise KeyboardInterrupt


@pytest.fixture
def unjoined(monkeypatch):
    distributed.leave()
    for name in ("LOCAL_RANK", "DS_ACCELERATOR"):
        monkeypatch.delenv(name, raising=False)
    yield
    distributed.leave()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_runs_that_finish_or_fail_leave_the_process_as_it_was(workspace, unjoined):
    before = snapshot()
    for stage, precision in enumerate(["fp32", "bf16", "fp16", "fp32"]):
        workspace.train(f"stage-{stage}", steps=2, deepspeed=engine_json(stage, precision, disable_python_gc=True))
        assert snapshot() == before and not dist.is_initialized()
    with pytest.raises(KeyboardInterrupt):
        workspace.train("interrupted", [Interrupt()], deepspeed=engine_json(3))
    assert snapshot() == before and not dist.is_initialized()
    workspace.train("again", steps=2, deepspeed=engine_json(0))
    assert workspace.series("again") == workspace.series("stage-0")
    gc.collect()  # DeepSpeed's destructors must not need the process group


def test_repeated_runs_leave_no_connections_or_threads_behind(workspace, unjoined):
    counts = []
    for number in range(3):
        workspace.train(str(number), steps=1, deepspeed=engine_json(2))
        gc.collect()
        counts.append((len(psutil.Process().net_connections("all")), psutil.Process().num_threads()))
    assert counts[1] == counts[2]


def test_the_callers_own_process_group_is_used_and_kept(workspace, unjoined):
    for name in ("first", "second"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group = dist.group.WORLD
        assert workspace.train(name, steps=1, deepspeed=engine_json(1)).finished
        assert dist.group.WORLD is group
        dist.destroy_process_group()


def train_twice_and_compare(jobs):
    for name in ("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME"):  # so that joining has to set both
        del os.environ[name]
    torch.set_num_threads(os.cpu_count())
    before, during, changes = snapshot(), [], []

    class Record(pretrain.Callback):
        def on_log(self, metrics):
            during.append((torch.get_num_threads(), os.environ["GLOO_SOCKET_IFNAME"]))

    for flags in jobs:
        pretrain.train(pretrain.load_experiment(flags=flags), [Record()])
        after = snapshot()
        changes += [(before[key], after[key]) for key in before if before[key] != after[key]]
    assert not changes, changes  # only now, so that the other rank is not left waiting
    assert dist.is_initialized()
    assert set(during) <= {(max(1, os.cpu_count() // 2), "lo")}


@pytest.mark.integration
def test_launched_ranks_stay_joined_and_each_run_sets_them_up_again(workspace):
    hierarchical = engine_json(3)
    hierarchical["zero_optimization"]["zero_hpz_partition_size"] = 2
    jobs = [workspace.flags(n, steps=2, deepspeed=json) for n, json in (("a", hierarchical), ("b", engine_json(3)))]
    job = Job(workspace.folder, jobs[-1], 2, prepare=partial(train_twice_and_compare, jobs))
    assert job.statuses() == [0, 0], job.output
    assert workspace.series("a") == pytest.approx(workspace.series("b"), abs=1e-5)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_malloc_keeps_large_blocks_until_the_outermost_block_ends():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.malloc.argtypes, libc.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]

    def maps_large_blocks():
        """glibc sets bit 1 of a block's size field if it came from mmap. The pages are never touched."""
        block = libc.malloc(2**31)
        size_field = ctypes.c_size_t.from_address(block - ctypes.sizeof(ctypes.c_size_t)).value
        libc.free(block)
        return bool(size_field & 2)

    with preserved_process():
        assert maps_large_blocks()
        with preserved_process("cpu"):
            with preserved_process("cpu"):
                assert not maps_large_blocks()
            assert not maps_large_blocks()
        assert maps_large_blocks()


@pytest.mark.gpu
def test_the_cuda_generators_and_the_current_device_are_put_back(workspace):
    with torch.cuda.device(last := torch.cuda.device_count() - 1):
        torch.rand(1, device="cuda")
        states = torch.cuda.get_rng_state_all()
        workspace.train(device="cuda", steps=1)
        assert torch.cuda.current_device() == last
        assert all(map(torch.equal, states, torch.cuda.get_rng_state_all()))
