"""run_pretraining_hier.py of xcgoner's GluonNLP, and run_hier.sh, which starts it."""

import itertools
import re

from pretrain.errors import UserError
from pretrain.migrate import common
from pretrain.migrate.draft import Draft
from pretrain.migrate.flags import Flag, count, dead, number, one_of, share, switch, whole
from pretrain.migrate.pasted import CommandLine

TITLE = "GluonNLP's run_pretraining_hier.py"

_ONLY_RAW = "It counts only with --raw: ready-made examples keep their pairs and masks."
_VOCABULARIES = {
    "book_corpus_wiki_en_uncased": "uncased",
    "book_corpus_wiki_en_cased": "cased",
    "wiki_multilingual_uncased": "multilingual-uncased",
    "wiki_multilingual_cased": "multilingual-cased",
    "wiki_cn_cased": "chinese",
}
_SIZES = {"base": "bert_12_768_12", "large": "bert_24_1024_16"}
_OPTIMIZERS = ("bertadam", "lamb", "adam", "sgd")
_SCRIPT_PLACES = "model data - - optimizer - batch_size accumulate lr warmup_ratio num_steps - ckpt_dir sentencepiece"

FLAGS = {
    "batch_size": Flag(8, count),
    "accumulate": Flag(1, count),
    "use_avg_len": switch(),
    "num_buckets": dead("Batches have no padding here, so they need no buckets."),
    "num_steps": Flag(20, count),
    "lr": Flag(1e-4, number),
    "warmup_ratio": Flag(0.01, share),
    "optimizer": Flag("bertadam", str.lower),
    "data": Flag(),
    "data_eval": Flag(unused="It is empty."),
    "raw": switch(),
    "max_seq_length": Flag(512, count, _ONLY_RAW),
    "short_seq_prob": Flag(0.1, share, _ONLY_RAW),
    "masked_lm_prob": Flag(0.15, share, _ONLY_RAW),
    "max_predictions_per_seq": Flag(80, count, _ONLY_RAW),
    "whole_word_mask": switch(_ONLY_RAW),
    "cased": switch("The tokenizer knows its own case."),
    "dataset_name": Flag("book_corpus_wiki_en_uncased", one_of(" ".join(_VOCABULARIES)), "--sentencepiece wins."),
    "sentencepiece": Flag(unused="It is empty."),
    "model": Flag("bert_12_768_12"),
    "pretrained": switch("The weights are those of --start_step."),
    "dtype": Flag("float16", one_of("float16 float32")),
    "ckpt_dir": Flag("./ckpt_dir"),
    "ckpt_interval": Flag(25000, count),
    "log_interval": Flag(250, count),
    "start_step": Flag(0, whole, "The run starts at its beginning anyway."),
    "gpus": Flag("0"),
    "batch_size_eval": dead("Micro-batches are sized to fit memory."),
    "eval_use_npz": switch("A file's format is detected."),
    "num_data_workers": dead("Text is tokenized once, on all cores."),
    "kvstore": dead("DeepSpeed reduces the gradients."),
    "verbose": switch(common.LOGGING),
    **dict.fromkeys(["sp_nbest", "sp_alpha"], dead("SentencePiece's pieces are not sampled here.")),
    **dict.fromkeys(["dummy_data_len", "profile"], dead("It served benchmarks only.")),
}


def translate(line: CommandLine) -> Draft:
    is_wrapped = line.script.endswith("run_hier.sh")
    draft = Draft(TITLE, FLAGS, _unwrapped(line) if is_wrapped else line)
    old = draft.old
    if is_wrapped:
        draft.warn(
            "What run_hier.sh sets itself is not known: add its --gpus, --use_avg_len and --data_eval at the end."
        )
    if old.start_step >= old.num_steps:
        raise UserError(f"--start_step is {old.start_step}, but --num_steps is {old.num_steps}.", "No step is left.")
    common.set_output(draft, "ckpt_dir", "runs/gluon", is_taken=bool(old.start_step))
    _model(draft)
    _tokenizer(draft)
    _data(draft)
    common.set_optimizer(draft, "lr")
    draft.set("optimizer.name", old.optimizer if old.optimizer in _OPTIMIZERS else "bertadam", "optimizer")
    if old.optimizer not in _OPTIMIZERS:
        draft.warn(f"--optimizer {old.optimizer} has no equal here, so bertadam takes its place. Check optimizer.lr.")
    common.set_first_bert_schedule(draft, "num_steps", "lr", "warmup_ratio", old.start_step)
    draft.take("log_every", "log_interval")
    common.keep_every_checkpoint(draft, old.ckpt_interval, "ckpt_interval")
    common.set_engine(draft, old.dtype == "float16", "dtype")
    _batch(draft)
    return draft


def _unwrapped(line: CommandLine) -> CommandLine:
    words = list(itertools.takewhile(lambda word: not word.startswith("--"), line.arguments))
    if len(words) not in (13, 14) or words[5] not in ("npz", "raw") or not words[3].isdecimal():
        raise UserError(
            f"These {len(words)} words are not the arguments of run_hier.sh.",
            "It takes: size, corpus, host file, processes, optimizer, npz or raw, batch, accumulate, rate, warm-up, "
            "steps, Python, run name, and perhaps a SentencePiece model.",
        )
    words[0] = _SIZES.get(words[0].lower(), words[0])
    flags = [f"--{name}={word}" for name, word in zip(_SCRIPT_PLACES.split(), words, strict=False) if name != "-"]
    return CommandLine(
        ["-np", words[3]], ".py", [*flags, *["--raw"] * (words[5] == "raw"), *line.arguments[len(words) :]]
    )


def _model(draft: Draft) -> None:
    old = draft.old
    if not (found := re.fullmatch(r"bert_([1-9]\d*)_([1-9]\d*)_([1-9]\d*)", old.model)):
        raise UserError(f"--model is {old.model!r}.", "It must be bert_LAYERS_WIDTH_HEADS, such as bert_12_768_12.")
    layers, width, heads = map(int, found.groups())
    if old.start_step:
        file = common.inside(common.as_path(old.ckpt_dir), f"{old.start_step:07d}.params")
        draft.set("model.name", file, "start_step")
        draft.set("model.overrides.num_attention_heads", heads, "model", note="the file tells the other sizes")
        draft.warn(f"Only the weights of step {old.start_step} are read: the optimizer's moments start anew.")
    elif old.pretrained:
        size, kind = {name: size for size, name in _SIZES.items()}.get(old.model), _VOCABULARIES[old.dataset_name]
        if not size or old.sentencepiece or (size == "large" and kind not in ("cased", "uncased")):
            raise UserError(f"--pretrained: Google has no {old.model} with this vocabulary.", "Leave the flag out.")
        draft.set("model.name", f"google-bert/bert-{size}-{kind}", "pretrained", "model")
    else:
        draft.set("model.name", "bert-base", "model", note="random weights")
        for field, value in common.bert_shape(layers, width, heads).items():
            draft.set(f"model.overrides.{field}", value)
        if old.model == "bert_6_768_12":
            draft.warn("By mistake, the old program gave bert_6_768_12 twelve layers. Here it has six.")
    draft.set("model.overrides.hidden_act", "gelu_new", note="the fork's; GluonNLP's own is gelu")


def _tokenizer(draft: Draft) -> None:
    old = draft.old
    if old.sentencepiece:
        draft.take("tokenizer.name", "sentencepiece")
    else:
        draft.set("tokenizer.name", f"google-bert/bert-base-{_VOCABULARIES[old.dataset_name]}", "dataset_name")
    keeps_case = bool(old.sentencepiece) or not old.dataset_name.endswith("_uncased")
    if old.raw and old.cased != keeps_case:
        was, now = ("kept", "lowers") if old.cased else ("lowered", "keeps")
        draft.warn(f"The old run {was} the text's case (see --cased), but this tokenizer {now} it.")


def _data(draft: Draft) -> None:
    old = draft.old
    draft.require("data", "data.train")
    for key, flag in (("data.train", "data"), ("data.eval", "data_eval")):
        if patterns := [part.strip() for part in (getattr(old, flag) or "").split(",") if part.strip()]:
            draft.set(key, patterns, flag)
    if old.data_eval:
        draft.take("eval_every", "ckpt_interval")
    else:
        common.hold_nothing_out(draft)
    draft.set("objective.name", "bert")
    if not old.raw:
        draft.set("data.max_length", common.POSITIONS, note="an upper bound; shorter examples cost no more for it")
        return
    draft.take("data.max_length", "max_seq_length")
    draft.set("data.layout", "blocks", "raw", note="a blank line ends a document")
    draft.set("objective.masking", "word" if old.whole_word_mask else "token", "whole_word_mask")
    draft.take("objective.mask_rate", "masked_lm_prob")
    draft.take("objective.max_predictions", "max_predictions_per_seq")
    draft.take("objective.short_seq_prob", "short_seq_prob")


def _batch(draft: Draft) -> None:
    old, processes = draft.old, draft.line.processes or 1
    if not draft.line.processes:
        draft.warn("No launcher tells the number of hosts, so this is the batch of one. Multiply it by their number.")
    # A host's processes, of which there mostly was one, divided its GPUs.
    hosts = min(draft.line.hosts or processes, processes)
    devices = max(processes, hosts * len(old.gpus.split(",")))
    size, flags = old.batch_size * old.accumulate * devices, ("batch_size", "accumulate", "gpus")
    note = f"on {devices} device{'s' * (devices > 1)} in all"
    if old.use_avg_len:
        longest = old.max_seq_length if old.raw else common.POSITIONS
        note += ", and at least the longest sequence" * (size < longest)
        draft.set("batch.tokens", max(size, longest), *flags, "use_avg_len", note=note)
        draft.warn("batch.tokens counts real tokens. --batch_size counted some padding, so old batches held fewer.")
    else:
        draft.set("batch.sequences", size, *flags, note=note)
    note = "1.0 on the sum of a process's GPUs, of which this is the mean"
    draft.set("deepspeed.gradient_clipping", processes / devices, note=note)
    if not old.gpus:
        draft.set("device", "cpu", "gpus")
