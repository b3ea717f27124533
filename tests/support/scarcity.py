"""Ranks that are really short of memory."""

import os
import resource

import psutil

from pretrain.engine.hardware import host_memory
from pretrain.engine.memory.activations import Activations
from pretrain.training import run


def always_measure(monkeypatch):
    """A tiny model is otherwise known to fit."""
    monkeypatch.setattr("pretrain.engine.memory.estimates.activations_ceiling", lambda _: Activations(0, 1e12))


def limit_memory_of_rank_1():
    """From the moment at which micro-batches are sized, the kernel grants it SPARE_MIB more."""
    real = run.choose_splitter

    def choose_splitter(*arguments):
        limit = psutil.Process().memory_info().data + int(os.environ["SPARE_MIB"]) * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        return real(*arguments)

    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_DATA, (host_memory() - 1,) * 2)
        run.choose_splitter = choose_splitter
