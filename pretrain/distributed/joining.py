"""Joining a launcher's job, or starting a process group of one."""

import ipaddress
import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from pretrain.distributed.gpus import expects_gpu, take_gpu
from pretrain.distributed.placement import Placement
from pretrain.distributed.ranks import Heartbeat, Ranks
from pretrain.distributed.timeouts import COLLECTIVE_TIMEOUT
from pretrain.errors import UserError, brief

_MPI_LOCAL_RANK = "OMPI_COMM_WORLD_LOCAL_RANK"
_PORT_IN_USE = "EADDRINUSE"  # in the message: PyTorch raises one type for all network errors

_joined: Ranks | None = None
_world: dist.ProcessGroup | None = None
_interface: str | None = None
_store: dist.Store | None = None
_rendezvous_numbers = itertools.count(1)


def join(device_setting: str, timeout_seconds: float = 600) -> Ranks:
    """`timeout_seconds` is how many seconds the other ranks may take to arrive. Later calls reuse the process group."""
    global _joined, _world
    placement, wants_gpu = Placement.of(os.environ), expects_gpu(device_setting)
    if _world is not dist.group.WORLD:  # the caller has destroyed or replaced it
        _joined = None
    if _joined and wants_gpu != (_joined.device.type == "cuda"):
        leave()
    if not _joined:
        if not dist.is_initialized():
            _start_group(placement, "nccl" if wants_gpu and torch.cuda.is_available() else "gloo", timeout_seconds)
        _joined, _world = _find_ranks(placement, wants_gpu, timeout_seconds), dist.group.WORLD
    _configure_process(_joined, placement)
    return replace(_joined, heartbeat=Heartbeat())


def leave() -> None:
    global _joined, _world, _interface
    _joined = _world = _interface = None
    if dist.is_initialized():
        dist.destroy_process_group()


def _find_ranks(placement: Placement, wants_gpu: bool, timeout_seconds: float) -> Ranks:
    ranks, timeout = (
        Ranks(dist.get_rank(), dist.get_world_size(), 1, torch.device("cpu")),
        timedelta(seconds=timeout_seconds),
    )
    with _connecting(placement):
        groups = [dist.new_group(backend="gloo", timeout=timeout) for _ in range(2 * (ranks.size > 1))]
        ranks = replace(ranks, cpu_group=groups[0], background_group=groups[1]) if groups else ranks
        hosts = ranks.gather(socket.gethostname())
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(COLLECTIVE_TIMEOUT, group)
    ranks = replace(ranks, hosts=hosts, local_size=placement.local_size or hosts.count(hosts[ranks.rank]))
    with ranks.together():
        device = take_gpu(placement.local_rank, ranks.local_size) if wants_gpu else ranks.device
    ranks.require_same({"their devices": device.type}, "Leave out the hosts without a GPU, or set device: cpu.")
    return replace(ranks, device=device)


def _configure_process(ranks: Ranks, placement: Placement) -> None:
    """On every call of `join`, since these settings are undone after each run."""
    if ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
    # DeepSpeed takes its device from here.
    os.environ["LOCAL_RANK"] = str(placement.local_rank if ranks.device.index is None else ranks.device.index)
    if _MPI_LOCAL_RANK in os.environ:  # it asserts that the two agree, even for a launcher inside mpirun
        os.environ[_MPI_LOCAL_RANK] = os.environ["LOCAL_RANK"]
    if _interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface)
    if ranks.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // ranks.local_size)))


def _start_group(placement: Placement, backend: str, timeout_seconds: float) -> None:
    global _store, _interface
    store: dist.Store
    if placement.size == 1:
        store, main_address = dist.HashStore(), "127.0.0.1"
    else:
        _store, restarts = (
            _store or _open_store(placement, timeout_seconds),
            os.environ.get("TORCHELASTIC_RESTART_COUNT", 0),
        )
        store = dist.PrefixStore(f"pretrain/{restarts}/{next(_rendezvous_numbers)}", _store)
        with _connecting(placement):
            main_address = _rendezvous(store, placement, timeout_seconds)
    # By default, gloo listens wherever the host's own name points, which is often the loopback.
    if _interface := _interface_towards(main_address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface)
    with _connecting(placement):
        timeout = COLLECTIVE_TIMEOUT if backend == "nccl" else timedelta(seconds=timeout_seconds)
        dist.init_process_group(backend, store=store, rank=placement.rank, world_size=placement.size, timeout=timeout)
    if backend == "gloo":
        dist.distributed_c10d._set_pg_timeout(COLLECTIVE_TIMEOUT)


@contextmanager
def _connecting(placement: Placement) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(
            f"Rank {placement.rank} on {socket.gethostname()} cannot connect to the others: {brief(error)}",
            "See rank 0's output. Open the firewall between the hosts, and if "
            f"{os.environ.get('GLOO_SOCKET_IFNAME', 'the default')} is the wrong interface, set GLOO_SOCKET_IFNAME.",
        ) from error


def _open_store(placement: Placement, timeout_seconds: float) -> dist.Store:
    is_server = placement.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, here = f"{placement.address}:{placement.port}", f"Rank {placement.rank} on {socket.gethostname()}"
    try:
        if not is_server:
            _await_listener(placement, timeout_seconds)
        return _connect(placement, is_server, timeout_seconds)
    except (RuntimeError, OSError) as error:
        if _PORT_IN_USE in str(error):
            raise UserError(
                f"Port {placement.port} on {socket.gethostname()} is in use.",
                "Choose another, with --master_port or MASTER_PORT.",
            ) from error
        raise UserError(
            f"{here} did not reach rank 0 at {address} in {timeout_seconds:g} s: {brief(error)}",
            "Check that rank 0 started, and MASTER_ADDR and the firewall. hang_timeout sets how long to wait.",
        ) from error


def _connect(placement: Placement, is_server: bool, timeout_seconds: float) -> dist.Store:
    """The client waits forever if another program listens on the port."""
    outcome: Future[dist.Store] = Future()
    timeout = timedelta(seconds=timeout_seconds)

    def attempt() -> None:
        try:
            outcome.set_result(dist.TCPStore(placement.address, placement.port, None, is_server, timeout, False))
        except RuntimeError as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        return outcome.result(timeout_seconds)
    except TimeoutError:
        raise OSError("something else answers there.") from None


def _await_listener(placement: Placement, timeout_seconds: float) -> None:
    """PyTorch's own client waits twice its timeout, cannot be interrupted, and fills the log with C++ stacks."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            return socket.create_connection(
                (placement.address, placement.port), timeout=min(timeout_seconds, 10)
            ).close()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def _rendezvous(store: dist.Store, placement: Placement, timeout_seconds: float) -> str:
    """Wait for all ranks. Returns rank 0's address as other hosts see it: on its own host it may be the loopback."""
    keys = [f"arrived/{rank}" for rank in range(placement.size)]
    store.set(keys[placement.rank], json.dumps(_resolve(placement.address)))
    deadline = time.monotonic() + timeout_seconds
    while not store.check(keys):
        if time.monotonic() > deadline:
            absent = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
            raise UserError(
                f"Of {placement.size} ranks, these did not join in {timeout_seconds:g} s: {', '.join(absent[:20])}.",
                "Look at their hosts' logs, or run `pretrain doctor`. hang_timeout sets how long to wait.",
            )
        time.sleep(0.05)
    addresses = [address for seen in store.multi_get(keys) if (address := json.loads(seen))]
    return min(addresses, key=lambda address: ipaddress.ip_address(address).is_loopback, default="127.0.0.1")


def _resolve(host: str) -> str | None:
    try:
        # PyTorch's transports work best over IPv4.
        return min(socket.getaddrinfo(host, None), key=lambda found: found[0] != socket.AF_INET)[4][0]  # type: ignore[return-value]
    except (OSError, UnicodeError):
        return None


def _interface_towards(address: str) -> str | None:
    """Connecting a datagram socket sends nothing: it only asks the routing table."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            source = probe.getsockname()[0]
    except OSError:
        return None
    return next(
        (name for name, entries in psutil.net_if_addrs().items() if source in [e.address for e in entries]), None
    )
