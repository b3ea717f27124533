"""A question with each window of its context: `[CLS] question [SEP] window [SEP]`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pretrain.data.readers.squad import Question
from pretrain.data.store.questions import question_at
from pretrain.data.store.shard import TARGET
from pretrain.objectives.texts.base import Text, TextConsumer, Texts, wrap


class Place(NamedTuple):
    """Where a window is in its context, and in its sequence."""

    question: Question
    begin: int
    """The first of the context's tokens that it has."""
    positions: slice


@dataclass(frozen=True, kw_only=True)
class WindowText(Text):
    place: Place


class Windowing:
    """How the contexts of some questions are cut, by their lengths in tokens alone."""

    def __init__(self, objective: TextConsumer, questions: np.ndarray, contexts: np.ndarray) -> None:
        self._vocabulary = vocabulary = objective.vocabulary
        self._specials = vocabulary.has_start + vocabulary.pair_separators + 1
        width, self._contexts = objective.max_length - self._specials, contexts
        # A long question gives way to its context, down to half of the sequence.
        self._questions = np.minimum(questions, np.maximum(width // 2, width - contexts))
        self._rooms = width - self._questions
        self._steps = np.maximum(1, self._rooms - np.minimum(objective.config.doc_stride, self._rooms // 2))
        self.counts = 1 + np.maximum(0, -((self._rooms - contexts) // self._steps))
        """The number of windows of each question."""
        self.cut_questions = int(np.sum(self._questions < questions))
        overlaps = (self.counts - 1) * (self._rooms - self._steps)
        self.tokens = int(np.sum(self.counts * (self._specials + self._questions) + contexts + overlaps))

    def lengths(self, indices: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """`numbers` says which of each question's windows."""
        left = self._contexts[indices] - numbers * self._steps[indices]
        return self._specials + self._questions[indices] + np.minimum(left, self._rooms[indices])

    def text(self, index: int, number: int, question: Question, asked: np.ndarray, context: np.ndarray) -> WindowText:
        """`asked` and `context` are all of their tokens."""
        begin = number * int(self._steps[index])
        window = context[begin : begin + self._rooms[index]]
        ids = wrap(self._vocabulary, asked[: self._questions[index]], window)
        positions = slice(len(ids) - 1 - len(window), len(ids) - 1)
        second_segment = positions.start if self._vocabulary.marks_segments else None
        return WindowText(ids, second_segment, place=Place(question, begin, positions))


class QuestionTexts(Texts):
    """The windows of a question follow each other."""

    def prepare(self) -> None:
        lengths = (np.concatenate(list(one)) for one in (self.corpus.target_lengths(), self.corpus.document_lengths()))
        self.windowing = Windowing(self.objective, *lengths)
        self._firsts = np.append(0, self.windowing.counts.cumsum())
        self.count, self.tokens_per_epoch = int(self._firsts[-1]), self.windowing.tokens

    def lengths(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        return self.windowing.lengths(*self._locate(indices))

    def spans(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        return super().spans(self._locate(indices)[0], epochs)

    def take(self, indices: np.ndarray, epochs: np.ndarray) -> list[Text]:
        return list(map(self._window, *(one.tolist() for one in self._locate(indices))))

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's question, and its number among the windows of that."""
        questions = self._firsts.searchsorted(indices, "right") - 1
        return questions, indices - self._firsts[questions]

    def _window(self, index: int, number: int) -> WindowText:
        question, (shard, record) = question_at(self.corpus, index), self.corpus.locate(index)
        return self.windowing.text(index, number, question, shard.record(record, TARGET), shard.record(record))
