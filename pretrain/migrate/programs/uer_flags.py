"""The flags of pretrain.py in UER-py and in its fork WID, and the config file that can hold any of them."""

import re
from typing import Any

from pretrain.errors import UserError
from pretrain.migrate import paths, settings
from pretrain.migrate.draft import ExperimentDraft
from pretrain.migrate.flags import Flag, boolean, count, fraction, ignored, natural, number, one_of, read_flags, switch

_PROCESSORS = "bert albert mlm lm bilm prefixlm mt t5 gsg bart cls cls_mlm"
_SCHEDULES = "linear cosine cosine_with_restarts polynomial constant constant_with_warmup inverse_sqrt tri_stage"
_TOKENIZERS = one_of("bert bpe char space xlmroberta")
_NOT_MASKED = "This objective does not mask in that way."
_NOT_COMPRESSING = "It applies only with --weight_squeeze."
_NOT_TRANSLATED = "Only mt has a tokenizer for its targets, and --tgt_spm_model_path wins over the other files."
_NOT_THE_TOKENIZERS = "The chosen tokenizer does not read it."
_NOT_IN_FAMILY = "The family in model.name has no such option."

ARCHITECTURE_FLAGS = {
    "encoder": Flag("transformer"),
    "decoder": Flag(),
    "embedding": Flag("word_pos_seg", nargs="+"),
    "tgt_embedding": Flag("word_pos_seg", nargs="+"),
    "mask": Flag("fully_visible"),
    "layernorm_positioning": Flag("post", one_of("pre post")),
    "layernorm": Flag("normal"),
    "feed_forward": Flag("dense"),
    "pooling": Flag("first"),
    **dict.fromkeys(
        """relative_position_embedding share_embedding remove_embedding_layernorm remove_attention_scale
        remove_transformer_bias factorized_embedding_parameterization parameter_sharing has_residual_attention
        has_lmtarget_bias bidirectional""".split(),
        switch(),
    ),
}
"""UER builds a model from these options. A family of transformers has each one fixed."""

FLAGS = ARCHITECTURE_FLAGS | {
    "dataset_path": Flag("dataset.pt"),
    "data_processor": Flag("mlm", one_of(_PROCESSORS)),
    "labels_num": ignored("The classes are counted from the data."),
    "config_path": Flag("models/bert/base_config.json"),
    "target": Flag(unused="The heads follow from objective.name.", nargs="+"),
    "prefix_lm_loss": switch("prefixlm always predicts just its target."),
    "tie_weights": switch(),
    "max_seq_length": Flag(512, count),
    "relative_attention_buckets_num": Flag(32, count, _NOT_IN_FAMILY),
    "dropout": Flag(0.1, fraction),
    "deep_init": switch("Loaded weights are not initialised."),
    "pretrained_model_path": Flag(unused="It is empty."),
    "output_model_path": Flag(),
    "batch_size": Flag(32, count),
    "accumulation_steps": Flag(1, count),
    "world_size": Flag(1, count),
    "total_steps": Flag(100000, count),
    "save_checkpoint_steps": Flag(10000, count),
    "report_steps": Flag(100, count),
    "learning_rate": Flag(2e-5, number),
    "warmup": Flag(0.1, fraction, "This schedule has no warm-up."),
    "lr_decay": Flag(0.5, fraction, "Only tri_stage uses it."),
    "optimizer": Flag("adamw", one_of("adamw adafactor")),
    "scheduler": Flag("linear", one_of(_SCHEDULES)),
    "seed": Flag(7, natural),
    "whole_word_masking": switch(_NOT_MASKED),
    "span_masking": switch(f"{_NOT_MASKED} Or --whole_word_masking wins."),
    "span_geo_prob": Flag(0.2, fraction, "It applies only where spans are masked."),
    "span_max_length": Flag(10, count, "It applies only where spans are masked."),
    "tokenizer": Flag("bert", _TOKENIZERS),
    "do_lower_case": Flag(True, boolean, _NOT_THE_TOKENIZERS),
    **dict.fromkeys(["vocab_path", "merges_path", "spm_model_path"], Flag(unused=_NOT_THE_TOKENIZERS)),
    "tgt_tokenizer": Flag("bert", _TOKENIZERS, _NOT_TRANSLATED),
    "tgt_do_lower_case": ignored("The targets are ids already, and their vocabulary decides the casing."),
    **dict.fromkeys(["tgt_vocab_path", "tgt_merges_path", "tgt_spm_model_path"], Flag(unused=_NOT_TRANSLATED)),
    "fp16": switch("With --deepspeed, the JSON decides the precision."),
    "fp16_opt_level": Flag("O1", one_of("O0 O1 O2 O3"), "It applies only with --fp16, and without --deepspeed."),
    "deepspeed": switch(),
    "deepspeed_config": Flag("models/deepspeed_config.json", unused="It applies only with --deepspeed."),
    "gpu_ranks": Flag(unused=settings.LAUNCHING, nargs="+"),
    **dict.fromkeys(["local_rank", "master_ip"], ignored(settings.LAUNCHING)),
    "backend": ignored("GPUs use NCCL, and CPUs Gloo."),
    "instances_buffer_size": ignored("Each epoch shuffles all examples, without a buffer."),
    **dict.fromkeys(["tb_path", "log_path", "log_level", "log_file_level", "print_ins_log"], ignored(settings.LOGGING)),
    "weight_squeeze": switch(),
    "target_dim": Flag(512, count, _NOT_COMPRESSING),
    "compactor_mask_strategy": Flag("dim", one_of("dim head"), _NOT_COMPRESSING),
    "w_step": Flag(1000, count, _NOT_COMPRESSING),
    "compactor_learning_rate": Flag(5e-5, number, _NOT_COMPRESSING),
    "comp_only": switch(_NOT_COMPRESSING),
    "l2_lambda": ignored("It edited Adam's moments. Here compress.penalty, on another scale, shrinks marked channels."),
    "mask_path": ignored("The masks are kept in the checkpoints, and the merge is a part of the run."),
}

_SIZES = "emb_size hidden_size feedforward_size heads_num layers_num decoder_layers_num attention_head_size"
_FILE_ONLY = dict.fromkeys(_SIZES.split(), Flag(read=count)) | {"hidden_act": Flag()}
_SHIPPED = re.compile(r"(?:.*/)?bert[/_](tiny|mini|small|medium|base|large)_config\.json")
_SHIPPED_SHAPES = {"tiny": (2, 128), "mini": (4, 256), "small": (4, 512), "medium": (8, 512), "large": (24, 1024)}


def read_config(draft: ExperimentDraft) -> bool:
    """Adds the file's entries, which flags override. Returns False if they had to be guessed."""
    path = draft.old.config_path
    entries, is_known = paths.json_if_present(path), True
    if entries is None:
        shipped = _SHIPPED.fullmatch(path)
        layers, width = _SHIPPED_SHAPES.get(shipped[1] if shipped else "", (12, 768))
        entries = {"layers_num": layers, "hidden_size": width, "heads_num": width // 64, "feedforward_size": 4 * width}
        entries |= {"hidden_act": "gelu"} if shipped else {}
        if is_known := bool(shipped):
            # UER's files for BERT name this processor, but WID can train only mlm.
            entries |= {} if draft.old.weight_squeeze or draft.old.target else {"data_processor": "bert"}
        guess = "those of UER's own file of that name" if shipped else "BERT-base's: set them in model.overrides"
        draft.warn(f"{path} was not found, so its entries are taken to be {guess}.")
    try:
        found, warnings = read_flags(FLAGS | _FILE_ONLY, [word for e in entries.items() for word in _as_words(*e)])
    except UserError as error:
        raise UserError(f"{path}: {error.problem.removeprefix('--')}", "Fix that entry.") from None
    for warning in warnings:
        draft.warn(f"{path}: {warning.removeprefix('--')}")
    draft.from_file = found.keys() - draft.given.keys()
    vars(draft.old).update(dict.fromkeys(_FILE_ONLY) | {name: found[name] for name in draft.from_file})
    return is_known


def _as_words(key: str, value: Any) -> list[str]:
    if key in FLAGS and not FLAGS[key].read:
        return [f"--{key}"] if value else []
    if value is None:
        return []
    return [f"--{key}", *map(str, value)] if isinstance(value, list) else [f"--{key}={value}"]
