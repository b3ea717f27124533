"""Checks of whole runs on all ranks: each precision and ZeRO stage, and resuming."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from pretrain.config.experiment import BatchConfig, Experiment, OptimizerConfig, ScheduleConfig
from pretrain.doctor import reference
from pretrain.doctor.comparison import judge, largest_error, tensor_error
from pretrain.doctor.reference import Trajectory
from pretrain.doctor.report import Outcome
from pretrain.doctor.runs import Recorder, Scratch
from pretrain.engine.hardware import fastest_dtype
from pretrain.engine.settings import DTYPE_NAMES
from pretrain.models.exporting import write_model
from pretrain.training.run import train

LAYOUT_REMEDY = (
    "Train with a precision and a ZeRO stage that pass. Install the versions of deepspeed and torch in "
    "constraints.txt. If one rank passes where several fail, suspect NCCL or the network."
)
RESUME_REMEDY = (
    "Do not rely on checkpoints until this passes. Check that the disk has room and keeps what is written, and "
    "install the versions of deepspeed and torch in constraints.txt."
)

_SGD_STEPS, _SGD_LR, _CLIPPING = 3, 0.3, 1.0
_RESUME_STEPS = 6
_PRECISIONS: dict[torch.dtype, dict[str, Any]] = {
    torch.float32: {},
    torch.float16: {"fp16": {"enabled": True, "initial_scale_power": 8}},  # from higher, it would skip steps
    torch.bfloat16: {"bf16": {"enabled": True}},
}


class TrainingChecks:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._ranks = scratch, scratch.ranks
        self._texts = reference.uneven_texts(max(16, 4 * self._ranks.size))

    def layout(self, dtype: torch.dtype, stage: int) -> Outcome:
        """With SGD, since Adam would hide a wrong scale of the gradients."""
        experiment = self._experiment(f"{DTYPE_NAMES[dtype]}-{stage}", _SGD_STEPS, dtype, stage)
        experiment.objective.name = f"{reference.__name__}.{reference.FixedMasks.__name__}"
        # Each step takes the whole corpus, so its order does not matter, and accumulates over micro-batches.
        experiment.batch = BatchConfig(sequences=len(self._texts), micro_tokens=reference.MAX_LENGTH)
        experiment.optimizer = OptimizerConfig(name="sgd", lr=_SGD_LR, weight_decay=0.0)
        found = self._run(experiment, Recorder())
        if not found:
            return "", ""
        return judge("error against plain PyTorch in fp32", self._errors(found, self._plain_loop, dtype), LAYOUT_REMEDY)

    def resume(self) -> Outcome:
        """In the fastest precision on ZeRO-1, with all that has a state: AdamW, the data's order and dropout."""
        dtype = fastest_dtype(self._ranks.device)
        whole, parted = (self._experiment(name, _RESUME_STEPS, dtype, stage=1) for name in ("whole", "parted"))
        for experiment in (whole, parted):
            experiment.model.overrides = {"hidden_dropout_prob": 0.1}
            experiment.batch.sequences = len(self._texts) // 2 + 1
            # A GPU does not repeat its rounding, which the usual eps would turn into whole steps for small gradients.
            experiment.optimizer = OptimizerConfig(lr=3e-3, eps=3e-3)
        expected, before = self._run(whole, Recorder()), Recorder(stop_after=_RESUME_STEPS // 2)
        train(parted, [before])
        # Its lines go on the same list, so a run that starts over has too many.
        found = self._run(parted, Recorder(lines=before.lines))
        if not found or not expected:
            return "", ""
        errors = self._errors(found, expected, dtype)
        return judge("error against a run that was not stopped", errors, RESUME_REMEDY)

    def _run(self, experiment: Experiment, recorder: Recorder) -> Trajectory | None:
        """None on all ranks but the main one."""
        linear = torch.nn.functional.linear
        result = train(experiment, [recorder])
        torch.nn.functional.linear = linear  # ZeRO-3 leaves its own in place, which the speed would be measured with
        if not self._ranks.is_main:
            return None
        weights = load_file(result.output / "model" / "model.safetensors")
        return Trajectory(recorder.series("loss"), recorder.series("grad_norm"), weights)

    def _experiment(self, name: str, steps: int, dtype: torch.dtype, stage: int) -> Experiment:
        experiment = self._scratch.experiment(name, self._texts, reference.VOCAB_SIZE, steps)
        experiment.model.name = str(self._start_folder)
        experiment.schedule = ScheduleConfig(name="constant", warmup=0)
        # By default, a model this small would fill one bucket, and ZeRO-3 would leave its parameters whole.
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
        zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 50_000)
        experiment.deepspeed = {"zero_optimization": zero, "gradient_clipping": _CLIPPING, **_PRECISIONS[dtype]}
        return experiment

    @cached_property
    def _start(self) -> transformers.PreTrainedModel:
        return reference.stock_model("bert")

    @cached_property
    def _start_folder(self) -> Path:
        folder, weights = self._scratch.own / "start", {n: p.detach() for n, p in self._start.named_parameters()}
        write_model(folder, type(self._start), self._start.config, weights, None)
        return folder

    @cached_property
    def _plain_loop(self) -> Trajectory:
        return reference.train_with_sgd(self._start, reference.examples_of(self._texts), _SGD_STEPS, _SGD_LR, _CLIPPING)

    def _errors(self, found: Trajectory, expected: Trajectory, dtype: torch.dtype) -> dict[str, tuple[float, float]]:
        first = {name: weight.detach() for name, weight in self._start.named_parameters()}
        updates = [{name: run.weights[name] - first[name] for name in first} for run in (found, expected)]
        tolerance = reference.GRADIENT_TOLERANCE[dtype]
        return {
            "loss": (largest_error(found.losses, expected.losses), reference.LOSS_TOLERANCE[dtype]),
            "gradient norm": (largest_error(found.gradient_norms, expected.gradient_norms), tolerance),
            "update": (tensor_error(*updates), tolerance),
        }
