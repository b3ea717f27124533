"""Sentence boundaries in English and Chinese text."""

import re

_CLOSERS = "\"'”’)\\]」』）"
_BOUNDARY = re.compile(
    rf"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)(?<!\b[ei]\.[ge])[.!?]{{1,8}}[{_CLOSERS}]*(?= +[^a-z\s])"
    rf"|[。！？]+[{_CLOSERS}]*"
    r"|\S(?=[^\S\n]*\n)"
)


def split_sentences(text: str) -> list[str]:
    """A line break always ends a sentence. Spaces go with the next one, so the parts join to the text."""
    ends = [match.end() for match in _BOUNDARY.finditer(text)]
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True) if start < end]
