"""The files by which sentence-transformers knows how a model embeds a text. The older layout is written."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pretrain.conversion.carried_files import LICENSES, MODULES, SENTENCE_SETTINGS, module_folders
from pretrain.errors import UserError
from pretrain.models.embedding import POOLINGS, Embedding
from pretrain.storage.text import read_json, read_text

_OF_THE_ENCODER, _OF_THE_MODEL = SENTENCE_SETTINGS
_FOLDERS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_MODES = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
}
_USE_THE_ENCODER = "To use only its encoder, copy the folder without modules.json."


def is_embedding_model(folder: Path) -> bool:
    return (folder / MODULES).is_file()


def read_embedding(folder: Path, name: str) -> Embedding:
    """A model that would give other embeddings here than in sentence-transformers is refused."""
    module_folders(folder)  # which refuses a broken list
    modules = json.loads(read_text(folder / MODULES))
    paths = {str(module.get("type")).rpartition(".")[2]: module["path"] for module in modules}
    if list(paths) not in (list(_FOLDERS), list(_FOLDERS)[:2]):
        raise UserError(
            f"{name} has the modules {', '.join(paths)}, but only pooling and normalization can follow the encoder.",
            _USE_THE_ENCODER,
        )
    pooling = read_json(folder / paths["Pooling"] / "config.json")
    modes = pooling.get("pooling_mode") or [_mode_of(key) for key, on in pooling.items() if "_mode_" in key and on]
    mode = modes if isinstance(modes, str) else " and ".join(modes) or "mean"
    if mode not in POOLINGS:
        raise UserError(f"{name} pools by {mode}, but only {' and '.join(POOLINGS)} are supported.", _USE_THE_ENCODER)
    encoder, model, tokenizer = (_optional(folder / file) for file in (*SENTENCE_SETTINGS, "tokenizer_config.json"))
    prompts = {key: text for key, text in (model.get("prompts") or {}).items() if text}
    if prompts and not pooling.get("include_prompt", True):
        raise UserError(f"{name} leaves its prompts out of the pooling, which is not supported.", _USE_THE_ENCODER)
    if model.get("truncate_dim"):
        remedy = f"Remove it from {_OF_THE_MODEL}. `pretrain evaluate --truncate_dim` scores the first dimensions."
        raise UserError(f"{name} sets truncate_dim, which is not supported.", remedy)
    length = encoder.get("max_seq_length") or tokenizer.get("model_max_length")
    return Embedding(
        pooling=mode,
        normalizes="Normalize" in paths,
        prompts=prompts,
        default_prompt_name=model.get("default_prompt_name") if model.get("default_prompt_name") in prompts else None,
        similarity=model.get("similarity_fn_name") or "cosine",
        max_length=length and int(length),
        lowercases=bool(encoder.get("do_lower_case")),
    )


def with_embedding(carried: Mapping[str, bytes], embedding: Embedding, width: int) -> dict[str, bytes]:
    """The files that a model carries, with those of sentence-transformers replaced."""
    kinds = list(_FOLDERS)[: 2 + embedding.normalizes]
    files = {
        MODULES: [
            {"idx": number, "name": str(number), "path": _FOLDERS[kind], "type": f"sentence_transformers.models.{kind}"}
            for number, kind in enumerate(kinds)
        ],
        f"{_FOLDERS['Pooling']}/config.json": {"word_embedding_dimension": width}
        | {key: mode == embedding.pooling for mode, key in _MODES.items()},
        _OF_THE_ENCODER: {"max_seq_length": embedding.max_length, "do_lower_case": embedding.lowercases},
        _OF_THE_MODEL: {
            "prompts": {**embedding.prompts, "query": embedding.query_prefix, "document": embedding.document_prefix},
            "default_prompt_name": embedding.default_prompt_name,
            "similarity_fn_name": embedding.similarity,
        },
    }
    kept = {name: content for name, content in carried.items() if name in LICENSES}
    return kept | {name: json.dumps(content, indent=2).encode() for name, content in files.items()}


def _mode_of(key: str) -> str:
    return next((mode for mode, own in _MODES.items() if own == key), key.removeprefix("pooling_mode_"))


def _optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}
