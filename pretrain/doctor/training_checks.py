"""The checks of `doctor --train`, and among them those of full runs: each precision and ZeRO stage, and resuming."""

import itertools
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from pretrain.config.experiment import BatchConfig, Experiment, OptimizerConfig, ScheduleConfig
from pretrain.doctor import model_checks, reference
from pretrain.doctor.network_checks import ALL_REDUCE, SHARED_FOLDER
from pretrain.doctor.rank_checks import RankCheck
from pretrain.doctor.reference import Trajectory, judge, largest_error, tensor_error
from pretrain.doctor.results import Outcome
from pretrain.doctor.scratch import MetricsRecorder, Scratch
from pretrain.doctor.speed_check import SPEED_REMEDY, check_speed
from pretrain.engine.hardware import fastest_dtype
from pretrain.engine.settings import DTYPE_NAMES
from pretrain.models.exporting import write_model
from pretrain.training.run import train

_ZERO_REMEDY = (
    "Train with a precision and a ZeRO stage that pass. Install the versions of deepspeed and torch in "
    "constraints.txt. If one rank passes where several fail, suspect NCCL or the network."
)
_RESUME_REMEDY = (
    "Do not rely on checkpoints until this passes. Check that the disk has free space and keeps what is written, and "
    "install the versions of deepspeed and torch in constraints.txt."
)

_SGD_STEPS, _SGD_LR, _CLIPPING = 3, 0.3, 1.0
_RESUME_STEPS = 6
_PRECISIONS: dict[torch.dtype, dict[str, Any]] = {
    torch.float32: {},
    torch.float16: {"fp16": {"enabled": True, "initial_scale_power": 8}},  # a higher scale would skip steps
    torch.bfloat16: {"bf16": {"enabled": True}},
}


def training_checks(scratch: Scratch) -> list[RankCheck]:
    """From the smallest part to a full run."""
    device, runs, checks = scratch.ranks.device, _RunChecks(scratch), []
    # Every rank must have the same list, even if their GPUs differ.
    supported = scratch.ranks.gather((model_checks.supported_dtypes(device), model_checks.supported_kernels(device)))
    dtypes, kernels = min(supported, key=lambda entry: len(entry[0]))
    # The timeout is generous, since the first check to use a library also loads it, perhaps from a slow mount.
    local = partial(RankCheck, timeout=300)
    joint = partial(local, needs=(ALL_REDUCE, SHARED_FOLDER))
    for name, kernel_dtypes in kernels.items():
        run = partial(model_checks.check_kernel, name, kernel_dtypes, device)
        checks += [local(f"{name} attention", run, model_checks.KERNEL_REMEDY)]
    for name in reference.FAMILIES:
        run = partial(model_checks.check_packing, name, scratch)
        checks += [local(f"packed {name}", run, model_checks.PACKING_REMEDY)]
    for dtype, stage in itertools.product(dtypes, range(4)):
        checks += [joint(f"{DTYPE_NAMES[dtype]} ZeRO-{stage}", partial(runs.zero_stage, dtype, stage), _ZERO_REMEDY)]
    checks += [joint("resume", runs.resume, _RESUME_REMEDY)]
    return [*checks, joint("speed", partial(check_speed, scratch), SPEED_REMEDY)]


class _RunChecks:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._ranks = scratch, scratch.ranks
        self._texts = reference.uneven_texts(max(16, 4 * self._ranks.size))
        self._start = reference.stock_model("bert")
        self._initial = {name: weight.detach() for name, weight in self._start.named_parameters()}

    def zero_stage(self, dtype: torch.dtype, stage: int) -> Outcome | None:
        """With SGD, since Adam would hide a wrong scale of the gradients."""
        experiment = self._experiment(f"{DTYPE_NAMES[dtype]}-{stage}", _SGD_STEPS, dtype, stage)
        experiment.objective.name = f"{reference.__name__}.{reference.FixedMasks.__name__}"
        # Each step takes the whole corpus, so its order does not matter, and accumulates over micro-batches.
        experiment.batch = BatchConfig(sequences=len(self._texts), micro_tokens=reference.MAX_LENGTH)
        experiment.optimizer = OptimizerConfig(name="sgd", lr=_SGD_LR, weight_decay=0.0)
        if not (found := self._run(experiment, MetricsRecorder())):
            return None
        return judge("error against plain PyTorch in fp32", self._errors(found, self._plain_loop, dtype), _ZERO_REMEDY)

    def resume(self) -> Outcome | None:
        """In the fastest precision on ZeRO-1, with everything that has state: AdamW, the data order and dropout."""
        dtype = fastest_dtype(self._ranks.device)
        straight, resumed = (self._experiment(name, _RESUME_STEPS, dtype, stage=1) for name in ("straight", "resumed"))
        for experiment in (straight, resumed):
            experiment.model.overrides = {"hidden_dropout_prob": 0.1}
            experiment.batch.sequences = len(self._texts) // 2 + 1
            # Rounding on a GPU is not reproducible, and with the usual eps it would decide small gradients' updates.
            experiment.optimizer = OptimizerConfig(lr=3e-3, eps=3e-3)
        expected, before = self._run(straight, MetricsRecorder()), MetricsRecorder(stop_after=_RESUME_STEPS // 2)
        train(resumed, [before])
        # Both halves log to one list, so a run that starts over has too many lines.
        found = self._run(resumed, MetricsRecorder(lines=before.lines))
        if not found or not expected:
            return None
        return judge("error against an uninterrupted run", self._errors(found, expected, dtype), _RESUME_REMEDY)

    def _run(self, experiment: Experiment, recorder: MetricsRecorder) -> Trajectory | None:
        """None on all ranks but the main one."""
        result = train(experiment, [recorder])
        if not self._ranks.is_main:
            return None
        weights = load_file(result.output / "model" / "model.safetensors")
        losses, norms = ([line[key] for line in recorder.lines] for key in ("loss", "grad_norm"))
        return Trajectory(losses, norms, weights)

    def _experiment(self, name: str, steps: int, dtype: torch.dtype, stage: int) -> Experiment:
        experiment = self._scratch.experiment(name, self._texts, reference.VOCAB_SIZE, steps)
        experiment.model.name = str(self._start_folder)
        experiment.schedule = ScheduleConfig(name="constant", warmup=0)
        # By default, a model this small would fill one bucket, and ZeRO-3 would not partition its parameters.
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
        zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 50_000)
        experiment.deepspeed = {"zero_optimization": zero, "gradient_clipping": _CLIPPING, **_PRECISIONS[dtype]}
        return experiment

    @cached_property
    def _start_folder(self) -> Path:
        folder = self._scratch.inputs / "start"
        write_model(folder, type(self._start), self._start.config, self._initial, None)
        return folder

    @cached_property
    def _plain_loop(self) -> Trajectory:
        return reference.train_with_sgd(self._start, reference.examples_of(self._texts), _SGD_STEPS, _SGD_LR, _CLIPPING)

    def _errors(self, found: Trajectory, expected: Trajectory, dtype: torch.dtype) -> dict[str, tuple[float, float]]:
        updates = [{name: run.weights[name] - old for name, old in self._initial.items()} for run in (found, expected)]
        tolerance = reference.GRADIENT_TOLERANCE[dtype]
        return {
            "loss": (largest_error(found.losses, expected.losses), reference.LOSS_TOLERANCE[dtype]),
            "gradient norm": (largest_error(found.gradient_norms, expected.gradient_norms), tolerance),
            "update": (tensor_error(*updates), tolerance),
        }
