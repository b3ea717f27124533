"""The lines that a run prints before its first step."""

import logging

import torch

from pretrain.build.splitting import BatchSplitter
from pretrain.config.objective_settings import idle_keys, unused_keys
from pretrain.distributed import Ranks
from pretrain.errors import redact
from pretrain.preparation.description import source_rows
from pretrain.training.state import Run

log = logging.getLogger(__name__)


def log_summary(run: Run, splitter: BatchSplitter) -> None:
    experiment, inputs, data, model = run.experiment, run.inputs, run.data, run.model.packed
    batch, optimizer = experiment.batch, experiment.optimizer
    parameters = sum(parameter.numel() for parameter in model.parameters())
    weights = "pretrained weights" if inputs.source.is_trained else "random weights"
    weights = "the weights that it was passed in with" if inputs.given else weights
    weights = f"weights from {run.start.checkpoint.name}" if run.start.checkpoint else weights
    size = f"{batch.sequences:,} sequences" if batch.sequences else f"{batch.tokens:,} tokens"
    micro = (
        f"{splitter.accumulation} micro-batches per rank"
        if splitter.accumulation
        else f"micro-batches of up to {splitter.micro_tokens:,} tokens"
    )
    path = f"packed, {model.kernel} attention" if model.is_packed else "padded: this family cannot be packed"
    records = "examples" if all(source.corpus.is_preprocessed for source in data.sources) else "documents"
    counted = "query tokens" if inputs.objective.needs.label_kind == "pairs" else "tokens"
    has_masks = any(shard.stats.predictions for shard in data.train.shards)
    masks = f"; {experiment.objective.masks} masks" if has_masks else ""
    keeps_masks = has_masks and experiment.objective.masks != "fresh"
    is_masking = "masking" not in {*unused_keys(experiment.objective.name), *idle_keys(experiment.objective)}
    name = redact(experiment.model.name or inputs.source.name)  # not that of a copy in the cache
    name = inputs.given.name if inputs.given else name
    phase = run.phase
    rows = {
        **({"Phase": f"{phase.name}, {phase.number + 1} of {phase.count}"} if phase.name else {}),
        "Model": f"{name}, {parameters / 1e6:,.1f}M parameters, {weights}; {path}",
        **({"Teacher": redact(experiment.teacher.name)} if experiment.teacher.name else {}),
        "Tokenizer": f"{inputs.chosen_tokenizer.description}, {inputs.vocabulary.size:,} tokens",
        "Data": f"{data.train.num_tokens:,} {counted} in {data.train.num_documents:,} {records}, "
        f"{data.validation.num_tokens:,} validation {counted}",
        **source_rows(data),
        "Objective": f"{experiment.objective.name}, {data.order.position_after(1):,} sequences of up to "
        f"{inputs.objective.max_length} tokens per epoch{masks}",
        **({"Masking": inputs.objective.masker.describe()} if is_masking and not keeps_masks else {}),
        **inputs.objective.describe(),
        **({"Classes": f"{len(inputs.objective.classes):,}"} if inputs.objective.classes else {}),
        "Batch": f"{size} per step, {micro}",
        "Steps": f"{'' if experiment.steps else 'about '}{run.timeline.expected_steps:,}; {optimizer.name} at "
        f"{optimizer.lr:g}, schedule {experiment.schedule.name}",
        "Engine": f"{run.settings.engine.describe()}; {_hardware(run.ranks)}",
        "Output": str(experiment.output),
    }
    log.info("%s", "\n".join(f"{name:<10} {text}" for name, text in rows.items()))


def _hardware(ranks: Ranks) -> str:
    is_gpu = ranks.device.type == "cuda"
    device = torch.cuda.get_device_name(ranks.device) if is_gpu else f"CPU, {torch.get_num_threads()} threads each"
    return f"{ranks.size} rank{'s' * (ranks.size > 1)} on {device}"
