"""A tag for every word, and the entities that the tags mark."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import regex
import torch

from pretrain.data.readers.base import WORD_BREAK, Passage
from pretrain.data.store.sentences import running_text
from pretrain.data.store.tokenizing import TextEncoder
from pretrain.models.batch import Example
from pretrain.objectives.builtin.tagging import word_windows
from pretrain.objectives.entity_tags import entities, with_prefixes
from pretrain.objectives.task import Task
from pretrain.objectives.texts.base import wrap
from pretrain.prediction.output import numbers
from pretrain.prediction.records import Record
from pretrain.prediction.tasks.base import Predictor, Prepared, Tokens, tokenize

_LETTER = r"[[\p{L}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}]]"
_WORD = regex.compile(rf"(?V1){_LETTER}(?:\p{{Cf}}*(?:{_LETTER}|\p{{M}}))*|(?![\s\p{{C}}])\X")
"""In running text: a run of letters and digits, or any other character that can be seen."""


class Tags(Predictor):
    term = "tags"
    objective: Task

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, sentences=False, target=self.tokenizer, labels=True, words=True)

    @cached_property
    def _prefixed(self) -> list[str] | None:
        return with_prefixes(self.objective.classes)

    def prepare(self, records: Sequence[Record]) -> list[Prepared]:
        sentences = list(map(_words_and_offsets, records))
        # A passage without text has no words, so a single empty word stands there as a space.
        texts = (WORD_BREAK.join(word.replace(WORD_BREAK, " ") for word in words) for words, _ in sentences)
        passages = (Passage(text or " " * len(words), True) for text, (words, _) in zip(texts, sentences, strict=True))
        return [
            Prepared(self._windows(tokens), is_empty=not sentence[0], context=sentence)
            for tokens, sentence in zip(tokenize(self._encoder, passages), sentences, strict=True)
        ]

    def _windows(self, tokens: Tokens) -> list[Example]:
        vocabulary, edges, examples = self.vocabulary, tokens.word_edges, []
        for begin, end in word_windows(edges, self.max_length - 1 - vocabulary.has_start):
            starts = edges[slice(*edges.searchsorted([begin, end]))] - begin + vocabulary.has_start
            examples.append(self.example(wrap(vocabulary, tokens.ids[begin:end]), starts))
        return examples

    def rows(self, logits: torch.Tensor) -> torch.Tensor:
        chosen = self.objective.predictions(logits)
        return torch.stack([chosen.float(), logits.softmax(-1).gather(1, chosen[:, None])[:, 0]], dim=1)

    def fields(self, record: Record, prepared: Prepared, outputs: list[np.ndarray]) -> dict[str, Any]:
        words, offsets = prepared.context
        chosen, scores = np.concatenate([np.empty((0, 2)), *outputs]).T
        ids = [int(number) if np.isfinite(score) else None for number, score in zip(chosen, scores, strict=True)]
        names = list(self.objective.classes)
        tags = [None if number is None else names[number] for number, _ in zip(ids, words, strict=True)]
        fields = {"words": words} if offsets is None else {"text": record.text, "words": words, "offsets": offsets}
        fields |= {"tags": tags, "scores": numbers(scores)}
        if not self._prefixed:
            return fields

        def entity(kind: str, first: int, stop: int) -> dict[str, Any]:
            found = {"entity_group": kind, "score": numbers(scores[first:stop].mean())}
            found |= {"start_word": first, "end_word": stop}
            if offsets is None:
                return found | {"word": running_text(WORD_BREAK.join(words[first:stop]))}
            start, end = offsets[first][0], offsets[stop - 1][1]
            return found | {"word": record.text[start:end], "start": start, "end": end}

        marked = entities(["O" if number is None else self._prefixed[number] for number in ids], set())
        return fields | {"entities": [entity(*one) for one in sorted(marked, key=lambda one: one[1])]}


def _words_and_offsets(record: Record) -> tuple[list[str], list[tuple[int, int]] | None]:
    if record.words is not None:
        return record.words, None
    found = list(_WORD.finditer(record.text))
    return [word[0] for word in found], [word.span() for word in found]
