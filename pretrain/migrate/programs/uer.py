"""pretrain.py of UER-py, and of its fork WID, which makes a model narrower."""

import posixpath

from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.migrate import paths, settings
from pretrain.migrate.command_line import CommandLine
from pretrain.migrate.draft import ExperimentDraft
from pretrain.migrate.programs.uer_flags import FLAGS as FLAGS
from pretrain.migrate.programs.uer_flags import read_config
from pretrain.migrate.programs.uer_model import translate_model

TITLE = "UER-py's or WID's pretrain.py"

_MASKING = ("mlm", "bert", "albert", "cls_mlm", "bart", "t5")
_PROCESSOR_OF_TARGETS = {"mlm_sp": "bert", "seq2seq": "mt"}
# UER gave DeepSpeed an optimizer, a schedule and a batch size of its own.
_OVERRIDDEN = "optimizer scheduler train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps".split()


def translate(line: CommandLine) -> ExperimentDraft:
    draft = ExperimentDraft(TITLE, FLAGS, line)
    old = draft.old
    is_config_known = read_config(draft)
    settings.set_output(draft, "output_model_path", "runs/uer")
    draft.copy("seed", "seed")
    _objective(draft)
    translate_model(draft, is_config_known)
    _tokenizer(draft)
    draft.set("data.train", [old.dataset_path], "dataset_path")
    draft.copy("data.max_length", "max_seq_length", settings.UPPER_BOUND)
    settings.disable_validation(draft)
    _optimizer(draft)
    _lengths(draft, _engine(draft))
    return draft


def _objective(draft: ExperimentDraft) -> None:
    old, flag = draft.old, "data_processor"
    if old.target and flag not in draft.given and flag not in draft.from_file:  # as before UER had both flags
        named = "_".join(sorted(old.target))
        named = _PROCESSOR_OF_TARGETS.get(named, named)
        if named in (*_MASKING, "lm", "bilm", "prefixlm", "mt", "gsg", "cls"):
            old.data_processor, flag = named, "target"
    draft.set("objective.name", old.data_processor, flag)
    if old.data_processor not in _MASKING:  # masking keys would be an error
        return
    note = "for examples without stored masks"
    if old.whole_word_masking:
        draft.set("objective.masking", "word", "whole_word_masking", note=note)
        draft.set("objective.segmenter", "jieba")
    elif old.span_masking:
        draft.set("objective.masking", "span", "span_masking", note=note)
        draft.copy("objective.span_prob", "span_geo_prob")
        draft.copy("objective.longest_span", "span_max_length")
    else:
        draft.set("objective.masking", "token", note=note)


def _tokenizer(draft: ExperimentDraft) -> None:
    old = draft.old
    if not _tokenizer_file(draft, "tokenizer.name", ""):
        draft.set("tokenizer.name", "./vocab.txt", "tokenizer", note="a guess")
        draft.warn("--vocab_path is missing. Set tokenizer.name to the vocabulary that the data set was made with.")
    if old.tokenizer != "xlmroberta" and not old.spm_model_path:
        if old.tokenizer == "bert":
            draft.copy("tokenizer.lowercase", "do_lower_case")
        else:
            draft.copy("tokenizer.kind", "tokenizer")
            draft.set("tokenizer.lowercase", False)
    has_target = old.data_processor == "mt" and _tokenizer_file(draft, "tokenizer.target", "tgt_")
    if has_target and old.tgt_tokenizer in ("char", "space") and not old.tgt_spm_model_path:
        draft.warn(f"The targets keep their ids, but are exported with WordPiece, not {old.tgt_tokenizer}.")


def _tokenizer_file(draft: ExperimentDraft, key: str, side: str) -> bool:
    flags = [side + name for name in ("tokenizer", "vocab_path", "merges_path", "spm_model_path")]
    kind, vocabulary, merges, pieces = (getattr(draft.old, flag) for flag in flags)
    if kind == "xlmroberta":
        draft.set(key, "FacebookAI/xlm-roberta-base", flags[0], flags[3], note="which renumbers the pieces as UER did")
    elif pieces:
        draft.set(key, pieces, flags[0], flags[3])
    elif vocabulary:
        draft.set(key, vocabulary, *flags[: 3 if kind == "bpe" else 2])
        if kind == "bpe" and merges != (wanted := posixpath.join(posixpath.dirname(vocabulary), "merges.txt")):
            draft.warn(f"Copy {merges or 'the merges'} to {wanted}: the tokenizer reads them from there.")
    return bool(kind == "xlmroberta" or pieces or vocabulary)


def _optimizer(draft: ExperimentDraft) -> None:
    old = draft.old
    settings.set_optimizer(draft, "learning_rate")
    if old.optimizer == "adamw":
        draft.set("optimizer.name", "bertadam", "optimizer", note="UER's has no bias correction")
    else:
        draft.copy("optimizer.name", "optimizer")
    draft.copy("schedule.name", "scheduler")
    if old.scheduler == "constant":
        draft.set("schedule.warmup", 0)
    else:
        draft.copy("schedule.warmup", "warmup")
    if old.scheduler == "tri_stage":
        draft.copy("schedule.decay", "lr_decay")


def _engine(draft: ExperimentDraft) -> int:
    """Returns the JSON's gradient accumulation, which multiplied --accumulation_steps."""
    old = draft.old
    if not old.deepspeed:
        flags = ["fp16", "fp16_opt_level"] if old.fp16 else []
        settings.set_engine(draft, old.fp16 and old.fp16_opt_level != "O0", *flags, stage=int(old.optimizer == "adamw"))
        draft.set("deepspeed.gradient_clipping", 0, note="UER did not clip")
        return 1
    draft.set("deepspeed", old.deepspeed_config, "deepspeed", "deepspeed_config")
    if not paths.is_file(old.deepspeed_config):
        draft.warn(
            f"{old.deepspeed_config} was not found. Remove its optimizer, scheduler and batch sizes, which UER "
            "overrode, or migrate again on the machine that has it."
        )
        return 1
    json_file = DeepSpeedJson.read(old.deepspeed_config)
    if overridden := [key for key in _OVERRIDDEN if key in json_file.entries]:
        kept = {key: value for key, value in json_file.entries.items() if key not in overridden}
        draft.set("deepspeed", kept, "deepspeed", "deepspeed_config", note=f"without {', '.join(overridden)}")
    if "gradient_clipping" not in json_file.entries:
        draft.warn("The JSON has no gradient_clipping, which here means 1.0. Write 0 for none.")
    return json_file.number("gradient_accumulation_steps", 1, least=1, whole=True)


def _lengths(draft: ExperimentDraft, json_accumulation: int) -> None:
    """UER counts its steps in micro-batches."""
    old = draft.old
    parts = old.accumulation_steps * json_accumulation

    def updates(flag: str) -> int:
        return max(1, getattr(old, flag) // parts)

    note = "their product" + f", times the JSON's accumulation of {json_accumulation}" * (json_accumulation > 1)
    factors = ("batch_size", "accumulation_steps", "world_size")
    draft.set("batch.sequences", old.batch_size * parts * old.world_size, *factors, note=note)
    if draft.line.processes not in (None, old.world_size):
        draft.warn(f"The launcher starts {draft.line.processes} processes, but UER divided its data by --world_size.")
    draft.set("steps", updates("total_steps"), "total_steps", note=f"{parts} micro-batches a step" * (parts > 1))
    draft.set("log_every", updates("report_steps"), "report_steps")
    settings.keep_every_checkpoint(draft, updates("save_checkpoint_steps"), "save_checkpoint_steps")
    if parts > 1 and old.scheduler != "constant":
        draft.warn(f"By mistake, UER went through only 1/{parts} of its schedule. This run goes through all of it.")
    if old.weight_squeeze:
        draft.set("compress.width", old.target_dim, "weight_squeeze", "target_dim")
        draft.copy("compress.strategy", "compactor_mask_strategy")
        draft.set("compress.every", updates("w_step"), "w_step")
        draft.copy("compress.lr", "compactor_learning_rate")
        draft.copy("compress.compactors_only", "comp_only")
