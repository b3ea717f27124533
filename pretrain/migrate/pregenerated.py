"""pytorch-pretrained-BERT's finetune_on_pregenerated.py."""

import re

from pretrain.migrate import common
from pretrain.migrate.draft import Draft
from pretrain.migrate.flags import Flag, count, dead, number, share, switch, whole
from pretrain.migrate.pasted import CommandLine

TITLE = "pytorch-pretrained-BERT's finetune_on_pregenerated.py"

_MAPPED = "Examples are always memory-mapped, from data.cache."
_GOOGLES = re.compile(r"bert-(base|large)-((multilingual-|german-)?(un)?cased(-whole-word-masking)?|chinese)")

FLAGS = {
    "pregenerated_data": Flag(),
    "epochs": Flag(3, count),
    "bert_model": Flag(),
    "do_lower_case": switch("The examples are word pieces already, and the model's own tokenizer knows its case."),
    "train_batch_size": Flag(32, count),
    "gradient_accumulation_steps": Flag(1, count),
    "local_rank": Flag(-1, int),
    "no_cuda": switch(),
    "learning_rate": Flag(3e-5, number),
    "warmup_proportion": Flag(0.1, share),
    "seed": Flag(42, whole),
    "fp16": switch(),
    "loss_scale": Flag(0, number, "It counts only with --fp16."),
    "reduce_memory": switch(_MAPPED),
    "temp_prefix": dead(_MAPPED),
    "output_dir": Flag(),
    "save_interval": Flag(20000, count),
}


def translate(line: CommandLine) -> Draft:
    draft = Draft(TITLE, FLAGS, line)
    old = draft.old
    common.set_output(draft, "output_dir", "runs/pregenerated")
    draft.take("seed", "seed")
    if draft.require("bert_model", "model.name"):
        _model(draft)
    if draft.require("pregenerated_data", "data.train"):
        draft.set("data.train", [old.pregenerated_data], "pregenerated_data")
    metrics = common.json_at_hand(common.inside(old.pregenerated_data or ".", "epoch_0_metrics.json")) or {}
    if isinstance(longest := metrics.get("max_seq_len"), int):
        draft.set("data.max_length", longest, note="from epoch_0_metrics.json")
    else:
        draft.set("data.max_length", common.POSITIONS, note="an upper bound; shorter examples cost no more for it")
    common.hold_nothing_out(draft)
    draft.set("objective.name", "bert")

    is_launched = old.local_rank != -1 or any("torch" in word for word in line.launcher if "/" not in word)
    if is_launched and not line.processes and not old.no_cuda:
        draft.warn("The number of processes is not on the command line. Multiply batch.sequences by it.")
    flags = ["local_rank"] if "local_rank" in draft.given else []
    common.set_batch_of_processes(draft, 1 if old.no_cuda else line.processes or 1, *flags)
    common.set_optimizer(draft, "learning_rate")
    draft.set("schedule.name", "linear")
    draft.take("schedule.warmup", "warmup_proportion")
    draft.take("epochs", "epochs")
    steps = max(1, old.save_interval // old.gradient_accumulation_steps)
    draft.set("checkpoint.every", steps, "save_interval", note="that counted micro-batches")
    draft.set("checkpoint.keep", 1)
    common.set_engine(draft, old.fp16, "fp16")
    if old.fp16:
        draft.take("deepspeed.fp16.loss_scale", "loss_scale", "0 is dynamic")
    else:
        draft.set("deepspeed.gradient_clipping", 1.0, note="of all gradients together, where it was of each tensor's")
    if old.no_cuda:
        draft.set("device", "cpu", "no_cuda")
    return draft


def _model(draft: Draft) -> None:
    name = draft.old.bert_model
    if _GOOGLES.fullmatch(name):
        draft.set("model.name", f"google-bert/{name}", "bert_model")
        return
    draft.set("model.name", common.as_path(name), "bert_model")
    if not name.endswith(".tar.gz"):
        draft.set("tokenizer.name", common.inside(common.as_path(name), "vocab.txt"))
    draft.take("tokenizer.lowercase", "do_lower_case")
