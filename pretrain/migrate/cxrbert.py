"""Med-UniC's starter of CXR-BERT's masked-LM training on a managed cloud."""

import glob
from pathlib import Path

from pretrain.migrate import common
from pretrain.migrate.draft import Draft
from pretrain.migrate.flags import Flag, count, dead, number, share, switch, whole
from pretrain.migrate.pasted import CommandLine
from pretrain.storage.text import read_text

TITLE = "Med-UniC's CXR-BERT starter"

_PLATFORM = "The platform passes it to launch/cloud.sh, which reads it as it is."
_EXTENDED_VOCABULARY = 35675

FLAGS = {
    "init_method": dead(_PLATFORM),
    "rank": dead(_PLATFORM),
    "nnodes": Flag(1, count),
    "nproc_per_node": Flag(None, whole),
    "pregenerated_data": Flag(),
    "model": Flag(),
    "load_model": Flag(0, whole, "It needs --model."),
    "train_batch_size": Flag(16, count),
    "gradient_accumulation_steps": Flag(1, count),
    "epochs": Flag(2, count),
    "learning_rate": Flag(1e-4, number),
    "warmup_steps": Flag(10000, whole),
    "mask_ratio": Flag(0.15, share),
    "max_seq_length": Flag(512, count),
    "nas_output_dir": Flag(),
    "fp16": switch("The old program used fp16 with or without it."),
    "model_type": dead("The old program could only train a lower-case BERT."),
    "apex_folder": dead("Mixed precision needs no apex here."),
    **dict.fromkeys(
        "world_size data_url cache_dir tensor_dir gpt_model max_ngram_in_sequence fusion_layer ngram_ratio".split(),
        dead(),
    ),
}


def translate(line: CommandLine) -> Draft:
    draft = Draft(TITLE, FLAGS, line)
    old = draft.old
    common.set_output(draft, "nas_output_dir", "runs/cxrbert")
    draft.set("seed", 42)
    if draft.require("model", "model.name and tokenizer.name"):
        _model(draft)
    if draft.require("pregenerated_data", "data.train"):
        folder = glob.escape(old.pregenerated_data).replace(",", "[,]")
        draft.set("data.train", [common.inside(folder, "mix_tokens*")], "pregenerated_data")
    draft.take("data.max_length", "max_seq_length", "a longer text gives several sequences, where it lost its end")
    common.hold_nothing_out(draft)
    draft.set("objective.name", "mlm")
    draft.take("objective.mask_rate", "mask_ratio")
    draft.set("objective.max_predictions", 77)

    if not old.nproc_per_node and not line.processes:
        draft.warn(
            "--nproc_per_node is missing, so a node counts as one process. Multiply batch.sequences by its GPUs."
        )
    processes = old.nproc_per_node * old.nnodes if old.nproc_per_node else line.processes or old.nnodes
    common.set_batch_of_processes(draft, processes, "nnodes", "nproc_per_node")
    common.set_optimizer(draft, "learning_rate", eps=1e-8)
    draft.set("schedule.name", "linear")
    draft.take("schedule.warmup", "warmup_steps")
    draft.take("epochs", "epochs")
    if old.epochs > 1:
        draft.set("checkpoint.keep_every", 1 / old.epochs, note="after each epoch")
    common.set_engine(draft, is_half=True)
    note = "1.0 on the sum of the micro-batches' gradients, of which this is the mean"
    draft.set("deepspeed.gradient_clipping", 1 / old.gradient_accumulation_steps, note=note)
    return draft


def _model(draft: Draft) -> None:
    folder = common.as_path(draft.old.model)
    config, vocabulary = common.inside(folder, "config.json"), common.inside(folder, "vocab.txt")
    draft.set("tokenizer.name", vocabulary, "model")
    draft.set("tokenizer.lowercase", True)
    if not draft.old.load_model:
        draft.set("model.name", config, "model", "load_model", note="random weights")
        draft.warn("Without --load_model 1 the weights start at random. For the folder's own, name it in model.name.")
        return
    draft.set("model.name", folder, "model", "load_model")
    fields = common.json_at_hand(config)
    if fields is None or not common.at_hand(vocabulary):
        draft.set("model.overrides.vocab_size", _EXTENDED_VOCABULARY, note="Med-UniC's; new rows start at random")
        draft.warn(f"{vocabulary} is not at hand. Set model.overrides.vocab_size to its number of lines.")
        return
    pieces = read_text(Path(vocabulary).expanduser()).rstrip("\n").count("\n") + 1
    if not isinstance(rows := fields.get("vocab_size"), int) or pieces > rows:
        draft.set("model.overrides.vocab_size", pieces, note="the lines of vocab.txt; new rows start at random")
