"""The training checks in their order, from the smallest part to the whole."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from pretrain.cluster.rank_status import FOLDER_VARIABLE
from pretrain.distributed import Ranks
from pretrain.doctor import model_checks
from pretrain.doctor.cluster_checks import ALL_REDUCE, SHARED_FOLDER
from pretrain.doctor.joint_checks import JointCheck, run_checks
from pretrain.doctor.reference import FAMILIES
from pretrain.doctor.runs import Scratch
from pretrain.doctor.shared_folder import remove_shared_folder
from pretrain.doctor.speed import SPEED_REMEDY, check_speed
from pretrain.doctor.training_checks import LAYOUT_REMEDY, RESUME_REMEDY, TrainingChecks
from pretrain.engine.settings import DTYPE_NAMES

# Generous, since the first check to use a library also loads it, perhaps from a slow mount.
_SECONDS = 300
_STAGES = range(4)


def run_with_training_checks(
    first: Sequence[JointCheck], ranks: Ranks, shared: str | None, done: Mapping[str, bool]
) -> None:
    """On every rank. All local files go into the folder of the host's agent, which removes it however ranks end."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    own = folder / f"inputs-{ranks.rank}"
    own.mkdir()
    run_checks([*first, *training_checks(Scratch(ranks, own, shared or str(folder / "runs")))], ranks, done)
    if ranks.is_main:
        remove_shared_folder(shared)  # the supervisor's host may not mount it


def training_checks(scratch: Scratch) -> list[JointCheck]:
    ranks, runs = scratch.ranks, TrainingChecks(scratch)
    by_rank = partial(JointCheck, seconds=_SECONDS)
    together = partial(by_rank, needs=(ALL_REDUCE, SHARED_FOLDER))
    # Every rank must have the same list, even if their GPUs differ.
    dtypes, kernels = min(
        ranks.gather((model_checks.supported_dtypes(ranks.device), model_checks.supported_kernels(ranks.device))),
        key=lambda supported: len(supported[0]),
    )
    return [
        *(
            by_rank(
                f"{name} attention", partial(model_checks.check_kernel, name, own, ranks), model_checks.KERNEL_REMEDY
            )
            for name, own in kernels.items()
        ),
        *(
            by_rank(f"packed {name}", partial(model_checks.check_packing, name, scratch), model_checks.PACKING_REMEDY)
            for name in FAMILIES
        ),
        *(
            together(f"{DTYPE_NAMES[dtype]} ZeRO-{stage}", partial(runs.layout, dtype, stage), LAYOUT_REMEDY)
            for dtype in dtypes
            for stage in _STAGES
        ),
        together("resume", runs.resume, RESUME_REMEDY),
        together("speed", partial(check_speed, scratch), SPEED_REMEDY),
    ]
