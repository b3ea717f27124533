"""OneFlow-Benchmark's run_pretraining.py."""

import re

from pretrain.errors import UserError
from pretrain.migrate import paths, settings
from pretrain.migrate.command_line import CommandLine
from pretrain.migrate.draft import ExperimentDraft
from pretrain.migrate.flags import Flag, boolean, count, fraction, ignored, number, one_of

TITLE = "OneFlow-Benchmark's run_pretraining.py"

_HEAD_SIZE = 64
_MAX_PARTS = 100_000
_VOCABULARIES = {
    21128: "bert-base-chinese",
    28996: "bert-base-cased",
    30522: "bert-base-uncased",
    105879: "bert-base-multilingual-uncased",
    119547: "bert-base-multilingual-cased",
}
_MAX_PADDING_ROWS = 128
_FROM_SNAPSHOT = "The snapshot decides it."

FLAGS = {
    "batch_size_per_device": Flag(64, count),
    "num_accumulation_steps": Flag(1, count),
    "gpu_num_per_node": Flag(1, count),
    "num_nodes": Flag(1, count),
    "node_ips": ignored(settings.LAUNCHING),
    "ctrl_port": ignored(settings.LAUNCHING),
    "iter_num": Flag(1144000, count),
    "learning_rate": Flag(1e-4, number),
    "warmup_proportion": Flag(0.1, fraction),
    "weight_decay_rate": Flag(0.01, number),
    "optimizer_type": Flag("adam", one_of("adam lamb")),
    "data_dir": Flag(),
    "data_part_num": Flag(32, count, "It needs --data_dir."),
    "seq_length": Flag(512, count),
    "max_predictions_per_seq": ignored("The records store their masks and their size."),
    "num_hidden_layers": Flag(24, count, _FROM_SNAPSHOT),
    "num_attention_heads": Flag(16, count),
    "max_position_embeddings": Flag(512, count, _FROM_SNAPSHOT),
    "type_vocab_size": Flag(2, count, _FROM_SNAPSHOT),
    "vocab_size": Flag(30522, count),
    "attention_probs_dropout_prob": Flag(0.1, fraction),
    "hidden_dropout_prob": Flag(0.1, fraction),
    "use_fp16": Flag(False, boolean, nargs="?"),
    "use_xla": Flag(False, boolean, nargs="?"),
    "model_save_dir": Flag(),
    "model_save_every_n_iter": Flag(10000, count),
    "save_last_snapshot": ignored("The last step is always saved."),
    "model_load_dir": Flag(unused="It is empty."),
    "loss_print_every_n_iter": Flag(10, count),
    "log_dir": ignored(settings.LOGGING),
    **dict.fromkeys("hidden_size_per_head do_train do_eval do_lower_case model".split(), ignored()),
}


def translate(line: CommandLine) -> ExperimentDraft:
    draft = ExperimentDraft(TITLE, FLAGS, line)
    old = draft.old
    settings.set_output(draft, "model_save_dir", "runs/oneflow")
    _model(draft)
    _data(draft)
    draft.set("objective.name", "bert")
    factors = ("batch_size_per_device", "num_accumulation_steps", "gpu_num_per_node", "num_nodes")
    size = old.batch_size_per_device * old.num_accumulation_steps * old.gpu_num_per_node * old.num_nodes
    draft.set("batch.sequences", size, *factors, note="their product")
    settings.set_optimizer(draft, "learning_rate")
    draft.copy("optimizer.weight_decay", "weight_decay_rate")
    if old.optimizer_type == "lamb":
        draft.copy("optimizer.name", "optimizer_type")
        draft.warn("LAMB's trust ratio here has the weight decay inside its norm, and leaves out biases and norms.")
    else:
        draft.set("optimizer.name", "bertadam", "optimizer_type", note="without bias correction")
    settings.set_original_bert_schedule(draft, "iter_num", "learning_rate", "warmup_proportion", _steps_done(draft))
    draft.copy("log_every", "loss_print_every_n_iter")
    settings.keep_every_checkpoint(draft, old.model_save_every_n_iter, "model_save_every_n_iter")
    settings.set_engine(draft, old.use_fp16, "use_fp16")
    return draft


def _model(draft: ExperimentDraft) -> None:
    old = draft.old
    if old.model_load_dir:
        draft.set("model.name", paths.explicit(old.model_load_dir), "model_load_dir")
        draft.copy("model.overrides.num_attention_heads", "num_attention_heads", "the snapshot gives the other sizes")
    else:
        draft.set("model.name", "bert-base", note="random weights")
        heads = old.num_attention_heads
        for field, size in settings.bert_shape(old.num_hidden_layers, _HEAD_SIZE * heads, heads).items():
            draft.set(f"model.overrides.{field}", size, field if field in FLAGS else "num_attention_heads")
        for field in ("max_position_embeddings", "type_vocab_size", "vocab_size"):
            draft.copy(f"model.overrides.{field}", field)
        draft.set("model.overrides.layer_norm_eps", 1e-5, note="OneFlow's")
    for field in ("attention_probs_dropout_prob", "hidden_dropout_prob"):
        draft.copy(f"model.overrides.{field}", field)
    if "use_xla" in draft.given:
        draft.copy("model.compile", "use_xla", "by torch.compile")
    names = [name for size, name in _VOCABULARIES.items() if 0 <= old.vocab_size - size < _MAX_PADDING_ROWS]
    draft.set("tokenizer.name", f"google-bert/{names[0]}" if names else "./vocab.txt", "vocab_size", note="a guess")
    draft.warn("The old program named no vocabulary. Set tokenizer.name to the one that the records were made with.")


def _data(draft: ExperimentDraft) -> None:
    old = draft.old
    if old.data_part_num > _MAX_PARTS:
        raise UserError(f"--data_part_num is {old.data_part_num:,}.", f"At most {_MAX_PARTS:,} parts can be listed.")
    if draft.require("data_dir", "data.train"):
        parts = [paths.join(old.data_dir, f"part-{number}") for number in range(old.data_part_num)]
        draft.set("data.train", parts, "data_dir", "data_part_num")
    draft.copy("data.max_length", "seq_length")
    settings.disable_validation(draft)


def _steps_done(draft: ExperimentDraft) -> int:
    """A snapshot stored its step in the schedule, and the learning rate was 0 from --iter_num on."""
    if not draft.old.model_load_dir:
        return 0
    found = re.search(r"snapshot_(\d+)/*$", draft.old.model_load_dir)
    done = int(found[1]) if found and int(found[1]) < draft.old.iter_num else 0
    schedule = "The run ends where the old schedule did" if done else "So is the schedule, which used to continue"
    draft.warn(f"Only the weights of the snapshot are read: the optimizer's state is reset. {schedule}.")
    return done
