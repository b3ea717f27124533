"""What a run will cost. The model is built without storage, and sized by the rules that training uses."""

import functools
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from pretrain.build.inputs import Inputs
from pretrain.build.intervals import Intervals
from pretrain.build.job import check_experiment
from pretrain.build.model import choose_transform, create_model
from pretrain.build.phase_models import check_succession
from pretrain.build.phases import check_records, for_finding_start
from pretrain.build.settings import Settings, resolve
from pretrain.build.starting_point import StartingPoint, find_start
from pretrain.checkpoints.finding import is_checkpoint_or_run
from pretrain.config.experiment import Experiment, ModelConfig, StartConfig
from pretrain.config.phases import Phase, phases_of
from pretrain.distributed import ALONE
from pretrain.engine.model_transform import ModelTransform
from pretrain.engine.optimizers import state_values
from pretrain.engine.process_state import preserved_process
from pretrain.engine.settings import DTYPE_NAMES, EngineSettings
from pretrain.errors import UserError, redact
from pretrain.metrics import formatting
from pretrain.metrics.console import Console
from pretrain.models.flops import flops_per_token
from pretrain.planning.data_survey import Origin, Survey, survey
from pretrain.planning.host_time import host_seconds
from pretrain.planning.layouts import Layout, Layouts
from pretrain.planning.machine import Machine
from pretrain.planning.preparing import Work, time_and_disk
from pretrain.planning.totals import in_total, layout_flags, merged_notes


@dataclass(frozen=True)
class Step:
    """What it takes to time a phase's step."""

    experiment: Experiment
    settings: EngineSettings
    survey: Survey
    machine: Machine
    tokens: float
    micro_tokens: int
    flops_per_token: float
    estimated_seconds: float


Timer = Callable[[Step, Path], float]
"""Gives the seconds that a step computes for. It may write into the folder."""


@preserved_process()
def plan(
    experiment: Experiment, count: int | None, gpu: str | None, mfu: float, timer: Timer | None = None
) -> dict[str, Any]:
    """The plan, as `--json` prints it."""
    experiment = check_experiment(experiment)
    machine = Machine.find(count, gpu, experiment.device)
    phases, resolved = phases_of(experiment), []
    for phase in phases:
        with phase.naming_errors():
            resolved.append(resolve(phase.experiment, machine.ranks, machine.fastest))
    with Console(sys.stderr), tempfile.TemporaryDirectory() as scratch:
        logging.getLogger("pretrain").setLevel(logging.WARNING)  # progress on a sample would mislead
        return _plan(phases, resolved, machine, mfu, timer, Path(scratch))


def _plan(
    phases: Sequence[Phase],
    resolved: Sequence[Settings],
    machine: Machine,
    mfu: float,
    timer: Timer | None,
    scratch: Path,
) -> dict[str, Any]:
    first, notes = _without_future_checkpoint(resolved[0].experiment)
    start, peak = find_start(for_finding_start(phases, first)), machine.peak_flops(resolved[0].engine.dtype)
    surveys, plans, own_notes = list[Survey](), [], []
    for phase, settings in zip(phases, resolved, strict=True):
        experiment, folder = replace(settings.experiment, start=first.start), scratch / f"phase{phase.number}"
        folder.mkdir()
        with phase.naming_errors():
            check_records(phase)
            origin = Origin(start, phases, surveys[0] if surveys else None)
            surveys.append(survey(experiment, origin, folder))
            # A stand-in for the first phase's tokenizer may have other special ids than one for real text.
            if phase.number and (surveys[0].basis != "assumed" or {one.basis for one in surveys[-2:]} == {"assumed"}):
                check_succession(surveys[-2].inputs, surveys[-1].inputs)
            costs, assumed = _costs(experiment, settings.engine, start, surveys[-1], machine, peak, mfu, timer, folder)
        plans.append(costs)
        own_notes.append(assumed)
    total = in_total(phases, plans)
    work = Work.in_all([data.work for data in surveys])
    sizes = plans[-1]["checkpoint_bytes"], 4 * total["parameters"]
    preparing, preparing_notes = time_and_disk(first, work, *sizes, len(phases))
    notes += [*preparing_notes, *merged_notes(phases, own_notes)]
    return total | preparing | {"assumptions": list(map(redact, notes))}


def _costs(
    experiment: Experiment,
    settings: EngineSettings,
    start: StartingPoint,
    data: Survey,
    machine: Machine,
    peak: float,
    mfu: float,
    timer: Timer | None,
    scratch: Path,
) -> tuple[dict[str, Any], list[str]]:
    """Of one phase, with what they assume."""
    transform = choose_transform(experiment, start, data.inputs, ALONE)
    build = functools.partial(_without_storage, experiment.model, data.inputs, transform)
    model = build()
    batch, label_fraction = experiment.batch, data.inputs.objective.head.label_fraction
    step_tokens = batch.tokens or (batch.sequences or 1) * data.mean_length
    length = _length(experiment, data, step_tokens)
    steps, tokens = length["steps"], length["tokens"]
    if steps:
        transform.plan(steps)
    layouts = Layouts(experiment, machine, model, build, data.inputs.objective, data.mean_length, step_tokens, steps)
    layout, advice = layouts.of(settings, batch.micro_tokens), layouts.recommended()
    per_token = flops_per_token(model, data.mean_length, label_fraction)
    if frozen := data.inputs.objective.head.frozen_model():  # it has no backward pass
        per_token += flops_per_token(frozen, data.mean_length, label_fraction) / 3
    if data.inputs.objective.step_terms:  # all micro-batches but one have a further forward pass
        per_token *= 1 + (1 - 1 / layout.accumulation) / 3
    ranks = machine.ranks.size
    flops_per_second = ranks * peak * mfu / (4 / 3 if settings.activation_checkpointing else 1)
    if timer and layout.fits:
        estimate = step_tokens * per_token / flops_per_second
        step = Step(experiment, settings, data, machine, step_tokens, layout.micro_tokens, per_token, estimate)
        flops_per_second *= estimate / timer(step, scratch)
    sending = layout.communication_bytes / machine.link_bytes_per_second
    parameters = sum(parameter.numel() for parameter in model.parameters())
    seconds_per_step = step_tokens * per_token / flops_per_second + sending
    host, host_note = host_seconds(experiment, data, ranks, layout.micro_tokens, layouts.is_packed(settings), scratch)
    checkpoint = 4 * (parameters + state_values(model, experiment.optimizer))  # weights and moments, fp32
    reached = flops_per_second / (ranks * peak) if timer else mfu
    notes = [*data.notes, *_assumptions(experiment, machine, settings, peak, reached, bool(timer)), host_note]
    notes += _left_behind(settings, advice[1].settings) if advice else []
    return {
        "model": redact(experiment.model.name or start.model_name),
        "parameters": parameters,
        "objective": experiment.objective.name,
        "max_length": data.inputs.objective.max_length,
        "data": data.basis,
        **length,
        "tokens_per_step": round(step_tokens),
        "flops_per_token": round(per_token),
        "flops": tokens and float(tokens * per_token),
        "device": machine.name,
        "ranks": ranks,
        "device_memory_bytes": machine.memory,
        "precision": DTYPE_NAMES[settings.dtype],
        **_described(layout),
        "stages": list(map(_described, layouts.by_stage(layout))),
        "checkpoint_bytes": checkpoint,
        "seconds_per_step": seconds_per_step,
        "host_seconds_per_step": host,
        "limited_by": None if host is None else "host" if host > seconds_per_step else "devices",
        "seconds": tokens and tokens * per_token / flops_per_second + steps * sending,
        "recommended": advice and _recommendation(experiment, *advice),
    }, notes


def _without_future_checkpoint(experiment: Experiment) -> tuple[Experiment, list[str]]:
    """A second stage may be planned before the first has run."""
    name = experiment.start.checkpoint
    if not name or is_checkpoint_or_run(name):
        return experiment, []
    if not experiment.model.name:
        raise UserError(
            f"start.checkpoint: {name} holds no checkpoint, so the model is unknown.",
            "To plan ahead of that run, name its model, as in --model.name bert-base.",
        )
    note = f"start.checkpoint: {name} holds no checkpoint yet. Its model is taken to be model.name."
    return replace(experiment, start=StartConfig()), [note]


def _without_storage(config: ModelConfig, inputs: Inputs, transform: ModelTransform) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        model = create_model(config, StartingPoint(inputs.source.name), inputs, seed=0)
        transform.wrap(model)
    return model


def _length(experiment: Experiment, data: Survey, step_tokens: float) -> dict[str, Any]:
    epoch = data.order.position_after(1) * data.mean_length if data.order else None
    intervals, batch, mean = Intervals.of(experiment, data.order or 1), experiment.batch, data.mean_length
    length, ramp = intervals.length, intervals.ramp
    if not epoch and length.unit == "examples":
        return dict.fromkeys(["steps", "tokens", "epochs", "tokens_per_epoch"])
    steps = intervals.expected_steps(batch, mean)
    tokens = length.amount * (mean if length.unit == "examples" else 1)
    if length.unit == "steps":
        ramp_steps = min(steps, ramp.amount if ramp.unit == "steps" else ramp.amount / step_tokens)
        lost_to_ramp = (1 - batch.ramp_from) * (ramp_steps + 1) / 2 if ramp_steps else 0
        left_over = mean / 2 if batch.tokens else 0  # the sequence that does not fit waits for the next step
        tokens = max(steps * mean, step_tokens * (steps - lost_to_ramp) - steps * left_over)
    return {
        "steps": steps,
        "tokens": round(tokens),
        "epochs": epoch and tokens / epoch,
        "tokens_per_epoch": epoch and round(epoch),
    }


def _described(layout: Layout) -> dict[str, Any]:
    own = {name: value for name, value in vars(layout).items() if name != "settings"}
    return {"stage": layout.settings.stage, "activation_checkpointing": layout.settings.activation_checkpointing} | own


def _recommendation(experiment: Experiment, json_name: str, layout: Layout) -> dict[str, Any]:
    """With the flags that turn the experiment into it."""
    flags = ["--deepspeed", json_name, *layout_flags(experiment, layout.settings.activation_checkpointing)]
    return {"deepspeed": json_name, "flags": flags} | _described(layout)


def _left_behind(own: EngineSettings, shipped: EngineSettings) -> list[str]:
    """What the experiment's JSON decides beside the layout, so that the recommended one would train otherwise."""
    keys = ("optimizer", "scheduler", "train_batch_size", "train_micro_batch_size_per_gpu")
    lost = [key for key in keys if own.json_file.get(key) is not None]
    lost += [f"gradient_clipping of {own.clipping:g}"] * (own.clipping != shipped.clipping)
    lost += [f"precision of {DTYPE_NAMES[own.dtype]}"] * (own.dtype != shipped.dtype)
    return [f"The recommended JSON lacks this one's {', '.join(lost)}. To train the same, copy that."] * bool(lost)


def _assumptions(
    experiment: Experiment, machine: Machine, settings: EngineSettings, peak: float, mfu: float, is_timed: bool
) -> list[str]:
    is_cpu, precision = machine.ranks.device.type == "cpu", DTYPE_NAMES[settings.dtype]
    source = "its data sheet's peak" if machine.sheet else "the throughput of a plain matmul, timed just now"
    speed = (
        f"Time is that of a few real steps on made-up text, which reached an MFU of {mfu:.0%}"
        if is_timed
        else f"Time assumes that each device reaches an MFU of {mfu:.0%} (--peak_share)"
    )
    notes = [
        "FLOPs count the matmuls of the forward and the backward pass, at the mean length of a sequence.",
        f"{speed} of {peak / 1e12:.3g} TFLOP/s in {precision}: {source}. "
        "It leaves out starting, evaluating and saving.",
        "Memory is the process's peak, libraries included."
        if is_cpu
        else "Memory counts the tensors of a step without a device. Neither it nor the MFU was measured on a GPU.",
    ]
    if machine.ranks.size > 1:
        link = formatting.count(machine.link_bytes_per_second / 1e9)
        notes.append(f"Traffic assumes a ring, {link} GB/s from each device, and no overlap with computing.")
    if experiment.compress.width:
        notes.append("Parameters include the compactors. FLOPs and time are those of the wide model without them.")
    return notes
