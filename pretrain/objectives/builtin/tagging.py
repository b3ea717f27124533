"""A tag for each word, predicted at the word's first token. A long sentence is split between words, not truncated."""

import itertools
import logging
from collections.abc import Iterator, Sequence, Set

import numpy as np
import transformers

from pretrain.data.readers.base import WORD_BREAK
from pretrain.data.readers.columns import listed
from pretrain.data.store.labels import label_of
from pretrain.data.store.shard import WORD_ENDS
from pretrain.models.batch import Example, Targets
from pretrain.objectives.head import Head
from pretrain.objectives.needs import DataNeeds
from pretrain.objectives.task import Task
from pretrain.objectives.task_metrics import class_metrics, entity_metrics, marks_entities
from pretrain.objectives.texts.base import Text, Texts, wrap

log = logging.getLogger(__name__)


class _TaggedTexts(Texts):
    """A text's label is 1 if it starts a sentence."""

    def prepare(self) -> None:
        self._specials = 1 + self.objective.vocabulary.has_start
        self._windows = np.fromiter(self._split(self.objective.max_length - self._specials), (np.int64, 3))
        self.count = len(self._windows)
        self.tokens_per_epoch = self.corpus.num_tokens + self._specials * len(self)

    def length(self, index: int, epoch: int) -> int:
        _, begin, end = self._windows[index].tolist()
        return end - begin + self._specials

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
            at = 0
            while at < len(edges) - 1:
                stop = max(at + 1, int(edges.searchsorted(edges[at] + width, side="right")) - 1)
                yield sentence, edges[at], min(edges[stop], edges[at] + width)  # one word may be too long by itself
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

    def learn_labels(self, names: Set[str], source: str) -> None:
        super().learn_labels(names, source)
        plain = sorted(name for name in names if not marks_entities([name]))
        # Parts of speech need no warning.
        if plain and (plain[0].isdecimal() or any(name.startswith("B-") for name in names)):
            log.warning("%s has tags that mark no entity, %s: f1 will count words, not entities", source, listed(plain))

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        assert text.tags
        return Example(text.ids, {"tags": text.tags, "opens": text.label_targets()})

    def longest_text(self) -> Text:
        ids = super().longest_text().ids
        return Text(ids, label=1, tags=Targets(np.arange(len(ids)), np.zeros_like(ids)))

    def metrics(self, examples: Sequence[Example], predictions: np.ndarray) -> dict[str, float]:
        labels, names = self.labels_of(examples), list(self.classes)
        by_word = class_metrics(labels, predictions, len(names))
        if not marks_entities(names):
            return by_word
        firsts = itertools.accumulate((len(example.targets["tags"].labels) for example in examples), initial=0)
        starts = {first for first, example in zip(firsts, examples, strict=False) if example.targets["opens"].labels[0]}
        true, predicted = ([names[number] for number in numbers.tolist()] for numbers in (labels, predictions))
        return {"accuracy": by_word["accuracy"]} | entity_metrics(true, predicted, starts)
