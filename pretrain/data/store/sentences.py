"""Sentence boundaries in English and Chinese text."""

import re

_CLOSERS = "\"'”’)\\]」』）"
# Starting with one character class lets `re` skip ahead to its next match, which is many times faster.
_BOUNDARY = re.compile(
    r"[.!?。！？\n](?:"
    r"(?<=[.!?])(?<!\b[A-Z].)(?<!\b(?:Mr|Ms|Dr|St|vs).)(?<!\bMrs.)(?<!\b[ei]\.[ge].)"
    rf"[.!?]{{0,7}}[{_CLOSERS}]*(?= +[^a-z\s])"
    rf"|(?<=[。！？])[。！？]*[{_CLOSERS}]*"
    r"|(?<=\n)\s*)"
)


def split_sentences(text: str) -> list[str]:
    """A line break always ends a sentence. Spaces go with the next one, so that joining them gives the text."""
    sentences, start = [], 0
    for match in _BOUNDARY.finditer(text):
        if sentence := text[start : match.end()].rstrip():
            sentences.append(sentence)
            start += len(sentence)
    return [*sentences, text[start:]] if start < len(text) else sentences
