"""Sentence boundaries in English and Chinese text."""

import re

_CLOSERS = "\"'”’)\\]」』）"
# Opening with one set of characters lets `re` skip to the next of them, which is many times quicker.
_BOUNDARY = re.compile(
    r"[.!?。！？\n](?:"
    r"(?<=[.!?])(?<!\b[A-Z].)(?<!\b(?:Mr|Ms|Dr|St|vs).)(?<!\bMrs.)(?<!\b[ei]\.[ge].)"
    rf"[.!?]{{0,7}}[{_CLOSERS}]*(?= +[^a-z\s])"
    rf"|(?<=[。！？])[。！？]*[{_CLOSERS}]*"
    r"|(?<=\n)\s*)"
)


def split_sentences(text: str) -> list[str]:
    """A line break always ends a sentence. Spaces go with the next one, so the parts join to the text."""
    sentences, start = [], 0
    for match in _BOUNDARY.finditer(text):
        if sentence := text[start : match.end()].rstrip():
            sentences.append(sentence)
            start += len(sentence)
    return [*sentences, text[start:]] if start < len(text) else sentences
