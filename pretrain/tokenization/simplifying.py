"""Fewer characters for a new vocabulary, so that a small one has room for more words."""

from collections import Counter
from collections.abc import Mapping

from tokenizers import Tokenizer, normalizers

from pretrain.tokenization.fitting import prepend_normalizers
from pretrain.tokenization.sample import Sample

_STRAIGHT_QUOTES = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"'}


def with_straight_quotes(sample: Sample) -> Sample:
    return _replaced(sample, _STRAIGHT_QUOTES)


def straighten_quotes(tokenizer: Tokenizer) -> None:
    prepend_normalizers(tokenizer, [normalizers.Replace(*pair) for pair in _STRAIGHT_QUOTES.items()])


def without_rare_characters(sample: Sample, coverage: float) -> Sample:
    """ASCII stays however rare it is, since the text of most tasks has it."""
    counts, rare = sample.characters, []
    losable = (1 - coverage) * counts.total()
    for character in sorted(counts, key=lambda character: (counts[character], character)):
        if not character.isascii() and (losable := losable - counts[character]) >= 0:
            rare.append(character)
    return _replaced(sample, dict.fromkeys(rare, " "))


def _replaced(sample: Sample, replacements: Mapping[str, str]) -> Sample:
    if not replacements:
        return sample
    table, characters = str.maketrans(dict(replacements)), Counter[str]()
    for character, count in sample.characters.items():
        characters[replacements.get(character, character)] += count
    return Sample([text.translate(table) for text in sample.texts], characters)
