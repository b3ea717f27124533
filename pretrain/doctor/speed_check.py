"""Tokens per second and MFU through the whole training loop, on a model that suits the device."""

from dataclasses import dataclass, replace

import torch
import transformers

from pretrain.config.experiment import ScheduleConfig
from pretrain.distributed import ALONE, Ranks
from pretrain.doctor.results import Outcome
from pretrain.doctor.scratch import MetricsRecorder, Scratch
from pretrain.doctor.synthetic import BERT_VOCAB_SIZE, make_texts
from pretrain.engine.hardware import fastest_dtype, memory_per_rank
from pretrain.engine.settings import DTYPE_NAMES
from pretrain.models.building import ModelSource
from pretrain.models.flops import flops_per_token
from pretrain.planning.machine import Machine
from pretrain.training.run import train

SPEED_REMEDY = (
    "Stop other work on the devices, and leave 4 GB free for a checkpoint in TMPDIR, or with several hosts in the "
    "shared folder. If another check failed, fix that first."
)

_TEXTS = 1024
_MIN_LOSS_DROP = 0.01


@dataclass(frozen=True)
class Workload:
    model: str
    sequences_per_rank: int
    length: int
    warm_steps: int
    timed_steps: int


WORKLOADS = {"cpu": Workload("bert-mini", 8, 128, 2, 6), "cuda": Workload("bert-base", 64, 512, 5, 20)}


def check_speed(scratch: Scratch) -> Outcome | None:
    """It fails only if the model does not learn, since the speed to expect depends on the device."""
    ranks, recorder = scratch.ranks, MetricsRecorder()
    work, dtype = WORKLOADS[ranks.device.type], fastest_dtype(ranks.device)
    texts = make_texts([work.length - 2] * _TEXTS, BERT_VOCAB_SIZE)
    experiment = scratch.experiment("speed", texts, BERT_VOCAB_SIZE, work.warm_steps + work.timed_steps)
    experiment.model.name, experiment.batch.sequences = work.model, work.sequences_per_rank * ranks.size
    experiment.optimizer.lr, experiment.schedule = 3e-4, ScheduleConfig(name="linear", warmup=work.warm_steps)
    train(experiment, [recorder])
    peak = sum(ranks.gather(_matmul_peak(ranks, dtype)))
    if not ranks.is_main:
        return None
    first, warm, last = (recorder.lines[step] for step in (0, work.warm_steps - 1, -1))
    if not last["loss"] < (1 - _MIN_LOSS_DROP) * first["loss"]:
        return f"{work.model} does not learn: loss {first['loss']:.2f}, then {last['loss']:.2f}", SPEED_REMEDY
    speed = (last["tokens"] - warm["tokens"]) / (last["time"] - warm["time"])
    with torch.device("meta"):
        model = transformers.BertForMaskedLM(ModelSource.find(work.model).config({"vocab_size": BERT_VOCAB_SIZE}, None))
    mfu = speed * flops_per_token(model, work.length, experiment.objective.mask_rate) / peak
    return (
        f"{speed:,.0f} tokens/s, MFU {mfu:.1%} of a measured matmul peak of {peak / 1e12:,.2f} TFLOP/s "
        f"({work.model}, {experiment.batch.sequences} sequences of {work.length}, {DTYPE_NAMES[dtype]})"
    ), ""


def _matmul_peak(ranks: Ranks, dtype: torch.dtype) -> float:
    """This rank's peak FLOP/s, measured while the other ranks measure theirs."""
    machine = Machine("", replace(ALONE, device=ranks.device), memory_per_rank(ranks.device, ranks.local_size), dtype)
    ranks.gather(None)
    return machine.peak_flops(dtype)
