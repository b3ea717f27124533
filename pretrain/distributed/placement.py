"""This process's rank and its job's address, from the environment variables of whichever launcher started it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pretrain.errors import UserError

DEFAULT_PORT = 29500

# The rank, the number of ranks, and the local rank. An inner launcher comes before those that may surround it.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),  # deepspeed and torchrun
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),  # MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),  # srun; a batch script itself has no step
)
_LOCAL_SIZES = ("LOCAL_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int | None = None
    address: str = "127.0.0.1"
    port: int = DEFAULT_PORT

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> "Placement":
        def number(name: str, default: int = 0) -> int:
            if not variables.get(name, "0").isdecimal():
                raise UserError(f"The variable {name} is {variables[name]!r}.", "It must be a whole number.")
            return int(variables.get(name, default))

        complete = [names for names in _LAUNCHERS if all(name in variables for name in names)]
        if is_without_local_rank(variables):
            complete.insert(0, _LAUNCHERS[0])
        if not complete:
            return cls()
        rank, size, local_rank = map(number, complete[0])
        if rank >= size:
            raise UserError(f"{complete[0][0]} is {rank}, but {complete[0][1]} is {size}.", "Ranks count from 0.")
        local_size = next((number(name) for name in _LOCAL_SIZES if name in variables), None)
        nodes = variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_JOB_NODELIST")
        address = variables.get("MASTER_ADDR") or ("127.0.0.1" if size in (1, local_size) else _first_node(nodes))
        # Jobs that share a Slurm node must not share a port.
        port = 20000 + number("SLURM_JOB_ID") % 10000 if "SLURM_JOB_ID" in variables else DEFAULT_PORT
        return cls(rank, size, local_rank, local_size, address, number("MASTER_PORT", port))


def is_first_rank() -> bool:
    return Placement.of(os.environ).rank == 0


def is_without_local_rank(variables: Mapping[str, str]) -> bool:
    """Platforms such as Kubeflow start one process on each node, and set RANK and WORLD_SIZE alone.

    Scripts also copy these two from srun's or mpirun's variables, which then give the local rank.
    """
    if "LOCAL_RANK" in variables or not {"RANK", "WORLD_SIZE"} <= variables.keys():
        return False
    pair = variables["RANK"], variables["WORLD_SIZE"]
    return not any((variables.get(rank), variables.get(size)) == pair for rank, size, _ in _LAUNCHERS[1:])


def node_placement(variables: Mapping[str, str]) -> Placement:
    """For a process that stands for its node: `rank` is the node's number, and `size` counts nodes."""
    placement = Placement.of(variables)
    if placement.local_rank:
        raise UserError(
            "Another launcher has started several processes on this host, and each would start all its ranks.",
            "Start one on each host, or run `pretrain train` under that launcher.",
        )
    # Kubeflow counts WORLD_SIZE in ranks once it is told how many a node has.
    nodes = variables.get("PET_NNODES", "")
    return replace(placement, size=int(nodes)) if nodes.isdecimal() else placement


def _first_node(nodes: str | None) -> str:
    """Of a Slurm list like `gpu[07-09,12],cpu3`."""
    if not nodes:
        raise UserError(
            "This job spans hosts, but MASTER_ADDR is not set.",
            "Set it to the host of rank 0, as in `mpirun -x MASTER_ADDR=host1`.",
        )
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
