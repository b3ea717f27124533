"""pytorch-pretrained-BERT's finetune_on_pregenerated.py."""

import re

from pretrain.migrate import paths, settings
from pretrain.migrate.command_line import CommandLine
from pretrain.migrate.draft import ExperimentDraft
from pretrain.migrate.flags import Flag, count, fraction, ignored, natural, number, switch

TITLE = "pytorch-pretrained-BERT's finetune_on_pregenerated.py"

_MAPPED = "Examples are always memory-mapped, from data.cache."
_GOOGLES = re.compile(r"bert-(base|large)-((multilingual-|german-)?(un)?cased(-whole-word-masking)?|chinese)")

FLAGS = {
    "pregenerated_data": Flag(),
    "epochs": Flag(3, count),
    "bert_model": Flag(),
    "do_lower_case": switch("The examples are word pieces already, and the model's tokenizer records its casing."),
    "train_batch_size": Flag(32, count),
    "gradient_accumulation_steps": Flag(1, count),
    "local_rank": Flag(-1, int),
    "no_cuda": switch(),
    "learning_rate": Flag(3e-5, number),
    "warmup_proportion": Flag(0.1, fraction),
    "seed": Flag(42, natural),
    "fp16": switch(),
    "loss_scale": Flag(0, number, "It applies only with --fp16."),
    "reduce_memory": switch(_MAPPED),
    "temp_prefix": ignored(_MAPPED),
    "output_dir": Flag(),
    "save_interval": Flag(20000, count),
}


def translate(line: CommandLine) -> ExperimentDraft:
    draft = ExperimentDraft(TITLE, FLAGS, line)
    old = draft.old
    settings.set_output(draft, "output_dir", "runs/pregenerated")
    draft.copy("seed", "seed")
    if draft.require("bert_model", "model.name"):
        _model(draft)
    if draft.require("pregenerated_data", "data.train"):
        draft.set("data.train", [old.pregenerated_data], "pregenerated_data")
    metrics = paths.json_if_present(paths.join(old.pregenerated_data or ".", "epoch_0_metrics.json")) or {}
    if isinstance(longest := metrics.get("max_seq_len"), int):
        draft.set("data.max_length", longest, note="from epoch_0_metrics.json")
    else:
        draft.set("data.max_length", settings.POSITIONS, note=settings.UPPER_BOUND)
    settings.disable_validation(draft)
    draft.set("objective.name", "bert")

    is_launched = old.local_rank != -1 or any("torch" in word for word in line.launcher if "/" not in word)
    if is_launched and not line.processes and not old.no_cuda:
        draft.warn("The number of processes is not on the command line. Multiply batch.sequences by it.")
    flags = ["local_rank"] if "local_rank" in draft.given else []
    settings.set_batch_of_processes(draft, 1 if old.no_cuda else line.processes or 1, *flags)
    settings.set_optimizer(draft, "learning_rate")
    draft.set("schedule.name", "linear")
    draft.copy("schedule.warmup", "warmup_proportion")
    draft.copy("epochs", "epochs")
    steps = max(1, old.save_interval // old.gradient_accumulation_steps)
    draft.set("checkpoint.every", steps, "save_interval", note="that counted micro-batches")
    draft.set("checkpoint.keep", 1)
    settings.set_engine(draft, old.fp16, "fp16")
    if old.fp16:
        draft.copy("deepspeed.fp16.loss_scale", "loss_scale", "0 is dynamic")
    else:
        draft.set("deepspeed.gradient_clipping", 1.0, note="on the global norm; the old program clipped each tensor")
    if old.no_cuda:
        draft.set("device", "cpu", "no_cuda")
    return draft


def _model(draft: ExperimentDraft) -> None:
    name = draft.old.bert_model
    if _GOOGLES.fullmatch(name):
        draft.set("model.name", f"google-bert/{name}", "bert_model")
        return
    draft.set("model.name", paths.explicit(name), "bert_model")
    if not name.endswith(".tar.gz"):
        draft.set("tokenizer.name", paths.join(paths.explicit(name), "vocab.txt"))
    draft.copy("tokenizer.lowercase", "do_lower_case")
