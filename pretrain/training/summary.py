"""The lines that a run prints before its first step."""

import torch

from pretrain.build.batches import BatchSplitter
from pretrain.build.setup import Setup
from pretrain.distributed import Ranks
from pretrain.errors import redact
from pretrain.preparation.description import source_rows


def summarise(setup: Setup, splitter: BatchSplitter, expected_steps: int) -> str:
    experiment, inputs, data, model = setup.experiment, setup.inputs, setup.data, setup.model
    batch, optimizer = experiment.batch, experiment.optimizer
    parameters = sum(parameter.numel() for parameter in model.parameters())
    size = f"{batch.sequences:,} sequences" if batch.sequences else f"{batch.tokens:,} tokens"
    micro = (
        f"{splitter.accumulation} micro-batches a rank"
        if splitter.accumulation
        else f"micro-batches of up to {splitter.micro_tokens:,} tokens"
    )
    path = f"packed, {model.kernel} attention" if model.is_packed else "padded: this family cannot be packed"
    records = "examples" if all(source.corpus.is_ready_made for source in data.sources) else "documents"
    has_masks = any(shard.notes.predictions for shard in data.train.shards)
    masks = f"; {experiment.objective.masks} masks" if has_masks else ""
    name = redact(experiment.model.name or inputs.source.name)  # not that of a copy in the cache
    rows = {
        "Model": f"{name}, {parameters / 1e6:,.1f}M parameters, {setup.weights_origin}; {path}",
        "Tokenizer": f"{inputs.tokenizer_origin}, {inputs.vocabulary.size:,} tokens",
        "Data": f"{data.train.num_tokens:,} tokens in {data.train.num_documents:,} {records}, "
        f"{data.held_out.num_tokens:,} tokens held out",
        **source_rows(data),
        "Objective": f"{experiment.objective.name}, {data.order.position_after(1):,} sequences of up to "
        f"{experiment.data.max_length} an epoch{masks}",
        **({"Classes": f"{len(inputs.objective.classes):,}"} if inputs.objective.classes else {}),
        "Batch": f"{size} a step, {micro}",
        "Steps": f"{'' if experiment.steps else 'about '}{expected_steps:,}; {optimizer.name} at {optimizer.lr:g}, "
        f"schedule {experiment.schedule.name}",
        "Engine": f"{setup.settings.describe()}; {_hardware(splitter.ranks)}",
        "Output": str(experiment.output),
    }
    return "\n".join(f"{name:<10} {text}" for name, text in rows.items())


def _hardware(ranks: Ranks) -> str:
    is_gpu = ranks.device.type == "cuda"
    device = torch.cuda.get_device_name(ranks.device) if is_gpu else f"CPU, {torch.get_num_threads()} threads each"
    return f"{ranks.size} rank{'s' * (ranks.size > 1)} on {device}"
