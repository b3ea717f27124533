"""From a source to a stock model, with an account of every tensor."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import transformers

from pretrain.conversion.model_config import Overrides, make_config
from pretrain.conversion.source import Source, Stored, some
from pretrain.conversion.tensor_matching import Match, best_match, stated_class
from pretrain.errors import UserError

_OPTIONAL = re.compile(r"pooler|seq_relationship|sop_classifier")
"""Small heads that many checkpoints come without."""


@dataclass(kw_only=True)
class Model:
    source: Source
    model_class: type
    config: transformers.PreTrainedConfig
    weights: dict[str, Stored] = field(default_factory=dict)
    """Each tied parameter once, under its first name."""
    aliases: dict[str, str] = field(default_factory=dict)
    """That first name, for each other one."""
    mapped: dict[str, str] = field(default_factory=dict)
    """The model's name for each of the source's."""
    missing: list[str] = field(default_factory=list)
    computed: list[str] = field(default_factory=list)
    """Tables that transformers works out, and never stores."""
    generator: "Model | None" = None
    parts: Sequence["Model"] = ()
    """What it is the mean of."""


def fit(source: Source, overrides: Overrides) -> Model:
    source.tensors = {_modern(name): tensor for name, tensor in source.tensors.items()}
    try:
        config = make_config(source, overrides)
        match = best_match(source, config)
    except UserError as error:  # what builds models speaks of the experiment's key
        raise UserError(*(text.replace("model.overrides", overrides.key) for text in error.args)) from error
    model = _tied_by_value(source, config, match)
    if len(model.weights) > len(match.groups) - len(match.absent) and not source.has_own_config:
        source.notices.append("The output layer differs from the embeddings, so the two are not tied.")
        if not config.is_encoder_decoder:  # whose configs mean more by it
            config = copy.deepcopy(config)
            config.tie_word_embeddings = False
            match = best_match(source, config)
            model = _tied_by_value(source, config, match)
    remedy = f"Check that it is whole, and that its config and {overrides.key} describe it."
    _account_for_absent(model, match, remedy)
    _account_for_unused(model, match, remedy)
    shapes = {name: tuple(tensor.shape) for name, tensor in match.skeleton.state_dict().items()}
    for name, theirs in match.found.items():
        if (tensor := source.tensors[theirs]).shape != shapes[name]:
            raise UserError(
                f"{source.path} has {tensor.name} of shape {list(tensor.shape)}, "
                f"but the config asks for {list(shapes[name])}.",
                remedy,
            )
    if stated_class(config) not in (None, model.model_class):
        source.notices.append(f"The config names {config.architectures[0]}, but the tensors make {_named(model)}.")
    elif not stated_class(config) and "Classification" in _named(model):
        source.notices.append(f"The head is taken for that of {_named(model)}. If not, override architectures.")
    _check_tokenizer(model)
    model.generator = fit(source.generator, Overrides()) if source.generator else None
    return model


def _modern(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _named(model: Model) -> str:
    return model.model_class.__name__


def _tied_by_value(source: Source, config: transformers.PreTrainedConfig, match: Match) -> Model:
    """What the config ties stays tied, unless the source has different values for it."""
    model = Model(source=source, model_class=type(match.skeleton), config=config)
    for first, *others in match.groups:
        present = {name: source.tensors[match.found[name]] for name in (first, *others) if name in match.found}
        if not present:
            continue
        model.weights[first] = shared = next(iter(present.values()))
        for name in others:
            if name in present and not present[name].equals(shared):
                model.weights[name] = present[name]
            else:
                model.aliases[name] = first
        for name, tensor in present.items():
            model.mapped.setdefault(tensor.name, model.aliases.get(name, name))
    return model


def _account_for_absent(model: Model, match: Match, remedy: str) -> None:
    skeleton = match.skeleton
    lacking: list[str] = []
    model.computed = list(skeleton._keys_to_ignore_on_save or ())
    present_modules = {name.rpartition(".")[0] for name in match.found}
    for name in (name for group in match.absent for name in group if name not in model.computed):
        is_whole_head = _OPTIONAL.search(name) and name.rpartition(".")[0] not in present_modules
        has_default = any(re.search(pattern, name) for pattern in skeleton._keys_to_ignore_on_load_missing or ())
        (model.missing if is_whole_head or has_default else lacking).append(name)
    if lacking:
        raise UserError(f"{model.source.path} lacks {some(lacking)}, which {_named(model)} needs.", remedy)


def _account_for_unused(model: Model, match: Match, remedy: str) -> None:
    source, used = model.source, set(match.found.values())
    unused = {name: tensor.name for name, tensor in source.tensors.items() if name not in used}
    if vital := [theirs for name, theirs in unused.items() if source.is_exact or match.is_vital(name)]:
        raise UserError(f"{source.path} holds {some(vital)}, which {_named(model)} has no place for.", remedy)
    source.dropped |= dict.fromkeys(unused.values(), f"no place in {_named(model)}")


def _check_tokenizer(model: Model) -> None:
    source, rows = model.source, getattr(model.config, "vocab_size", None)
    if source.tokenizer is None or not rows:
        return
    size = max(source.tokenizer.get_vocab().values()) + 1
    if size > rows:
        raise UserError(
            f"The tokenizer has {size:,} tokens, but {source.path} has embeddings for {rows:,}.",
            "Name the tokenizer that it was trained with, or put that one beside it.",
        )
    if size < rows and not source.has_own_config:
        source.notices.append(f"The tokenizer has {size:,} tokens, fewer than the model's {rows:,} embeddings.")
