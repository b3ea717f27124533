"""The config and the tokenizer that are stored beside a source's weights."""

import re
from collections.abc import Iterable
from pathlib import Path

from pretrain.conversion.source import SourceModel, abridged
from pretrain.errors import UserError
from pretrain.storage.text import read_json
from pretrain.tokenization.files import FILE_PATTERNS
from pretrain.tokenization.tokenizer import load_tokenizer

_USUAL_CONFIGS = ("config.json", "bert_config.json")
_SIGNS_OF_A_CONFIG = {"model_type", "num_attention_heads", "hidden_act", "hidden_size", "heads_num"}


def single(files: Iterable[Path], remedy: str = "Name one of them.") -> Path | None:
    """The only file, or None. Several are an error."""
    found = sorted(files)
    if found[1:]:
        raise UserError(f"{found[0].parent} holds {abridged(file.name for file in found)}.", remedy)
    return found[0] if found else None


def add_sidecars(source: SourceModel, *folders: Path) -> SourceModel:
    """Add the config and the tokenizer, each from the first folder that has one."""
    if config := next(filter(None, (_config_in(folder, source.path) for folder in folders)), None):
        source.fields |= read_json(config)
        source.config_file = config
        source.files.append(config)
    for folder in folders:
        files = [file for pattern in FILE_PATTERNS for file in folder.glob(pattern)]
        vocabularies = list(folder.glob("*vocab.txt"))
        if files or len(vocabularies) == 1:
            source.files += files or vocabularies
            try:
                source.tokenizer = load_tokenizer(str(folder if files else vocabularies[0]), key="The tokenizer")
            except UserError as error:
                source.tokenizer_problem = error.problem
                break
            if (files or vocabularies)[0].suffix == ".txt" and not (folder / "tokenizer_config.json").exists():
                kind = "uncased" if getattr(source.tokenizer, "do_lower_case", False) else "cased"
                source.notices.append(f"Nothing records the tokenizer's casing. Its vocabulary looks {kind}.")
            break
    return source


def _config_in(folder: Path, weights: Path) -> Path | None:
    stem = re.sub(r"\.\w+(-\d+)?$", "", weights.name)
    names = [f"{stem}_config.json", f"{stem}.json", f"{stem.replace('model', 'config')}.json", *_USUAL_CONFIGS]

    def describes_a_model(file: Path) -> bool:
        return file.is_file() and bool(read_json(file).keys() & _SIGNS_OF_A_CONFIG)

    named = next(filter(describes_a_model, (folder / name for name in names)), None)
    # DeepSpeed's own files need not be strict JSON.
    others = (file for file in folder.glob("*_config.json") if not re.search("ds_|deepspeed|zero", file.name))
    return named or single(filter(describes_a_model, others), "Name the one that describes these weights config.json.")
