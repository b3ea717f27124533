"""Which channels of a BERT are pruned together, and how many of each group are kept."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import transformers

from pretrain.errors import UserError

FAMILIES = ("bert", "roberta", "xlm-roberta")
RESIDUAL = "residual"
EMBEDDINGS = "embeddings"
"""Stands for the sum of the embedding tables, which stays wide until it reaches its norm."""

_LAYER = r"\w+\.encoder\.layer\.(\d+)\."
# By a module's name, the group that it reads and the one that it writes. None is a side that keeps its size.
_SIDES = {
    r"\w+\.embeddings\.LayerNorm": (EMBEDDINGS, RESIDUAL),
    _LAYER + r"attention\.self\.(?:query|key)": (RESIDUAL, "keys.{}"),
    _LAYER + r"attention\.self\.value": (RESIDUAL, "values.{}"),
    _LAYER + r"attention\.output\.dense": ("values.{}", RESIDUAL),
    _LAYER + r"intermediate\.dense": (RESIDUAL, "feed_forward.{}"),
    _LAYER + r"output\.dense": ("feed_forward.{}", RESIDUAL),
    _LAYER + r"(?:attention\.)?output\.LayerNorm": (RESIDUAL, RESIDUAL),
    r"cls\.predictions\.transform\.dense|lm_head\.dense": (RESIDUAL, "prediction"),
    r"cls\.predictions\.transform\.LayerNorm|lm_head\.layer_norm": ("prediction", "prediction"),
    r"cls\.predictions\.decoder|lm_head\.decoder": ("prediction", None),
    r"\w+\.pooler\.dense|classifier\.dense": (RESIDUAL, "pooled"),
    r"cls\.seq_relationship|classifier|classifier\.out_proj": ("pooled", None),
}


@dataclass(frozen=True)
class Group:
    """Channels that several modules share. Each of its blocks loses the same number, in runs of `unit`."""

    size: int
    target: int
    blocks: int = 1
    unit: int = 1


@dataclass(frozen=True)
class Layout:
    config: transformers.PreTrainedConfig
    """Of the wide model."""
    width: int
    strategy: str
    classifies_tokens: bool = False
    """Whether `classifier` reads each token's hidden state, and not a pooled one."""

    def __post_init__(self) -> None:
        config, width = self.config, self.width
        if config.model_type not in FAMILIES:
            raise UserError(
                f"compress.width is set, but {config.model_type} cannot be compressed.",
                f"Name a model of one of these families: {', '.join(FAMILIES)}.",
            )
        if width >= config.hidden_size:
            raise UserError(f"compress.width is {width}, and the model is {config.hidden_size} wide.", "Lower it.")
        heads = config.num_attention_heads
        multiples = {"dim": heads, "head": self.head_size}
        if width % (step := multiples[self.strategy]):
            kept = f"all {heads} heads" if self.strategy == "dim" else f"heads of size {step}"
            near = [str(n) for n in (width // step * step, (width // step + 1) * step) if 0 < n < config.hidden_size]
            ways = [f"Set it to {' or '.join(near)}."] if near else []
            ways += [f"With compress.strategy: {name}, {width} fits." for name, n in multiples.items() if not width % n]
            raise UserError(
                f"compress.width is {width}, but strategy {self.strategy} keeps {kept}, "
                f"and so needs a multiple of {step}.",
                " ".join(ways) or "Use the other compress.strategy.",
            )

    @property
    def head_size(self) -> int:
        return self.config.hidden_size // self.config.num_attention_heads

    @property
    def narrow_fields(self) -> dict[str, int]:
        config = self.config
        heads = config.num_attention_heads if self.strategy == "dim" else self.width // self.head_size
        inner = max(1, round(config.intermediate_size * self.width / config.hidden_size))
        return {"hidden_size": self.width, "num_attention_heads": heads, "intermediate_size": inner}

    def sides(self, module: str) -> tuple[str, str | None] | None:
        """The groups that a linear layer or a norm reads and writes. None for any other module."""
        if module == "classifier" and self.classifies_tokens:
            return RESIDUAL, None
        for pattern, (reads, writes) in _SIDES.items():
            if match := re.fullmatch(pattern, module):
                return self._named(reads, match), writes and self._named(writes, match)
        return None

    def for_parameters(self, names: Iterable[str]) -> "Layout":
        """The config does not say which head the model has."""
        return replace(self, classifies_tokens=not any(name.endswith("pooler.dense.weight") for name in names))

    def group(self, name: str) -> Group:
        kind, wide = name.partition(".")[0], self.config.hidden_size
        if kind == "feed_forward":
            return Group(self.config.intermediate_size, self.narrow_fields["intermediate_size"])
        if kind == "heads":
            return Group(wide, self.width, unit=self.head_size)
        return Group(wide, self.width, blocks=self.config.num_attention_heads if kind in ("keys", "values") else 1)

    def _named(self, template: str, match: re.Match[str]) -> str:
        # Within a head, keys and values may lose different channels. A whole head takes both with it.
        is_head = self.strategy == "head" and template.startswith(("keys", "values"))
        return ("heads.{}" if is_head else template).format(*match.groups())
