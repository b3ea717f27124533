"""A tag for each word, predicted at the word's first token. A long sentence is split between words, not truncated."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import transformers

from pretrain.data.readers.base import WORD_BREAK
from pretrain.data.readers.columns import listed
from pretrain.data.store.labels import Labels, label_of
from pretrain.data.store.shard import WORD_ENDS
from pretrain.errors import DataSettingNeeded
from pretrain.models.batch import Example, Targets
from pretrain.objectives.classes import OR_LIST_THEM, are_numbers
from pretrain.objectives.entity_tags import stray_tags, with_prefixes
from pretrain.objectives.head import Head
from pretrain.objectives.needs import DataNeeds
from pretrain.objectives.task import Task
from pretrain.objectives.task_metrics import class_metrics, entity_metrics
from pretrain.objectives.texts.base import Text, Texts, wrap


class _TaggedTexts(Texts):
    """A text's label is 1 if it starts a sentence."""

    def prepare(self) -> None:
        self._specials = 1 + self.objective.vocabulary.has_start
        self._windows = np.fromiter(self._split(self.objective.max_length - self._specials), (np.int64, 3))
        self.count = len(self._windows)
        self.tokens_per_epoch = self.corpus.num_tokens + self._specials * len(self)

    def lengths(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        _, begins, ends = self._windows[indices].T
        return ends - begins + self._specials

    def get(self, index: int, epoch: int) -> Text:
        sentence, begin, end = self._windows[index].tolist()
        starts, vocabulary = self._word_starts(sentence), self.objective.vocabulary
        first, stop = starts.searchsorted([begin, end])
        names = label_of(*self.corpus.locate(sentence)).split(WORD_BREAK)
        assert len(names) == len(starts)
        labels = np.array([self.objective.label_value(name) for name in names[first:stop]])
        tags = Targets(starts[first:stop] - begin + vocabulary.has_start, labels)
        return Text(wrap(vocabulary, self.corpus.tokens(begin, end)), label=int(not first), tags=tags)

    def _word_starts(self, sentence: int) -> np.ndarray:
        begin, end = self.corpus.document(sentence)
        return np.array([begin, *self.corpus.sentence_breaks(begin, end, WORD_ENDS)])

    def _split(self, width: int) -> Iterator[tuple[int, int, int]]:
        for sentence in range(self.corpus.num_documents):
            begin, end = self.corpus.document(sentence)
            edges = np.append(self._word_starts(sentence), end) if end - begin > width else np.array([begin, end])
            yield from ((sentence, *window) for window in word_windows(edges, width))


def word_windows(edges: np.ndarray, width: int) -> Iterator[tuple[int, int]]:
    """Spans of up to `width` tokens that end between words. `edges` has each word's first token, and the end."""
    at = 0
    while at < len(edges) - 1:
        stop = max(at + 1, int(edges.searchsorted(edges[at] + width, side="right")) - 1)
        yield edges[at], min(edges[stop], edges[at] + width)  # one word may be too long by itself
        at = stop


class _TokenHead(Head):
    models = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    description = "an encoder with a token classifier"


class Tagging(Task):
    needs = DataNeeds(min_length=5, column="label", label_kind="tags")
    texts_class = _TaggedTexts
    head_class = _TokenHead
    terms = ("tags",)
    extra_targets = ("opens",)
    main_metric = "f1"

    def check_classes(self, names: Sequence[str], labels: Labels) -> None:
        if stray := stray_tags(names):
            raise DataSettingNeeded(
                f"{labels.source} has tags that do not mark entities as its other tags do: {listed(stray)}.",
                f"Fix them, {OR_LIST_THEM}",
            )
        super().check_classes(names, labels)

    def _use_classes(self, names: Sequence[str]) -> None:
        super()._use_classes(names)
        self.main_metric = "accuracy" if are_numbers(names) else Tagging.main_metric

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        assert text.tags
        return Example(text.ids, {"tags": text.tags, "opens": text.label_targets()})

    def longest_text(self) -> Text:
        ids = super().longest_text().ids
        return Text(ids, label=1, tags=Targets(np.arange(len(ids)), np.zeros_like(ids)))

    def metrics(self, examples: Sequence[Example], predictions: np.ndarray) -> dict[str, float]:
        labels, names = self.labels_of(examples), with_prefixes(self.classes)
        by_word = class_metrics(labels, predictions, list(self.classes))
        if are_numbers(self.classes):  # they may stand for entities, whose F1 needs their names
            del by_word["f1"]
        if not names:
            return by_word
        firsts = itertools.accumulate((len(example.targets["tags"].labels) for example in examples), initial=0)
        starts = {first for first, example in zip(firsts, examples, strict=False) if example.targets["opens"].labels[0]}
        true, predicted = ([names[number] for number in numbers.tolist()] for numbers in (labels, predictions))
        return {"accuracy": by_word["accuracy"]} | entity_metrics(true, predicted, starts)
