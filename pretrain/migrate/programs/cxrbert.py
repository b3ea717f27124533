"""Med-UniC's start script for CXR-BERT's masked-LM training on a managed cloud."""

import glob
from pathlib import Path

from pretrain.migrate import paths, settings
from pretrain.migrate.command_line import CommandLine
from pretrain.migrate.draft import ExperimentDraft
from pretrain.migrate.flags import Flag, count, fraction, ignored, natural, number, switch
from pretrain.storage.text import read_text

TITLE = "Med-UniC's CXR-BERT start script"

_PLATFORM = "The platform passes it to launch/cloud.sh, which reads it as it is."
_EXTENDED_VOCABULARY = 35675

FLAGS = {
    "init_method": ignored(_PLATFORM),
    "rank": ignored(_PLATFORM),
    "nnodes": Flag(1, count),
    "nproc_per_node": Flag(None, natural),
    "pregenerated_data": Flag(),
    "model": Flag(),
    "load_model": Flag(0, natural, "It needs --model."),
    "train_batch_size": Flag(16, count),
    "gradient_accumulation_steps": Flag(1, count),
    "epochs": Flag(2, count),
    "learning_rate": Flag(1e-4, number),
    "warmup_steps": Flag(10000, natural),
    "mask_ratio": Flag(0.15, fraction),
    "max_seq_length": Flag(512, count),
    "nas_output_dir": Flag(),
    "fp16": switch("The old program used fp16 with or without it."),
    "model_type": ignored("The old program could only train a lower-case BERT."),
    "apex_folder": ignored("Mixed precision needs no apex here."),
    **dict.fromkeys("world_size data_url cache_dir tensor_dir gpt_model".split(), ignored()),
    **dict.fromkeys("max_ngram_in_sequence fusion_layer ngram_ratio".split(), ignored()),
}


def translate(line: CommandLine) -> ExperimentDraft:
    draft = ExperimentDraft(TITLE, FLAGS, line)
    old = draft.old
    settings.set_output(draft, "nas_output_dir", "runs/cxrbert")
    draft.set("seed", 42)
    if draft.require("model", "model.name and tokenizer.name"):
        _model(draft)
    if draft.require("pregenerated_data", "data.train"):
        folder = glob.escape(old.pregenerated_data).replace(",", "[,]")
        draft.set("data.train", [paths.join(folder, "mix_tokens*")], "pregenerated_data")
    draft.copy("data.max_length", "max_seq_length", "longer texts are split, where they used to be truncated")
    settings.disable_validation(draft)
    draft.set("objective.name", "mlm")
    draft.copy("objective.mask_rate", "mask_ratio")
    draft.set("objective.max_predictions", 77)

    if not old.nproc_per_node and not line.processes:
        draft.warn("--nproc_per_node is missing, so it counts as 1. Multiply batch.sequences by a node's GPUs.")
    processes = old.nproc_per_node * old.nnodes if old.nproc_per_node else line.processes or old.nnodes
    settings.set_batch_of_processes(draft, processes, "nnodes", "nproc_per_node")
    settings.set_optimizer(draft, "learning_rate", eps=1e-8)
    draft.set("schedule.name", "linear")
    draft.copy("schedule.warmup", "warmup_steps")
    draft.copy("epochs", "epochs")
    if old.epochs > 1:
        draft.set("checkpoint.keep_every", 1 / old.epochs, note="after each epoch")
    settings.set_engine(draft, is_half=True)
    note = "1.0 on the sum of the micro-batches' gradients, of which this is the mean"
    draft.set("deepspeed.gradient_clipping", 1 / old.gradient_accumulation_steps, note=note)
    return draft


def _model(draft: ExperimentDraft) -> None:
    folder = paths.explicit(draft.old.model)
    config, vocabulary = paths.join(folder, "config.json"), paths.join(folder, "vocab.txt")
    draft.set("tokenizer.name", vocabulary, "model")
    draft.set("tokenizer.lowercase", True)
    if not draft.old.load_model:
        draft.set("model.name", config, "model", "load_model", note="random weights")
        draft.warn("Without --load_model 1 the weights start at random. To load the folder's, name it in model.name.")
        return
    draft.set("model.name", folder, "model", "load_model")
    fields = paths.json_if_present(config)
    if fields is None or not paths.is_file(vocabulary):
        draft.set("model.overrides.vocab_size", _EXTENDED_VOCABULARY, note="Med-UniC's; new rows start at random")
        draft.warn(f"{vocabulary} was not found. Set model.overrides.vocab_size to its number of lines.")
        return
    pieces = read_text(Path(vocabulary).expanduser()).rstrip("\n").count("\n") + 1
    if not isinstance(rows := fields.get("vocab_size"), int) or pieces > rows:
        draft.set("model.overrides.vocab_size", pieces, note="the lines of vocab.txt; new rows start at random")
