"""A tag for each word, predicted at the word's first token. A long sentence is split between words, never cut."""

import itertools
import logging
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

import numpy as np
import transformers

from pretrain.data.readers.base import WORD_BREAK
from pretrain.data.readers.columns import listed
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.labels import label_of
from pretrain.data.store.shard import WORD_ENDS
from pretrain.models.batch import Example, Targets
from pretrain.objectives.base import encoder_class, sequence_label
from pretrain.objectives.task import Task
from pretrain.objectives.task_metrics import class_figures, entity_figures, marks_entities
from pretrain.objectives.texts.windows import Text, Texts, wrap
from pretrain.storage.cache import Cache

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _TaggedText(Text):
    tags: Targets[np.ndarray]
    opens_sentence: bool


class Tagging(Task):
    terms = ("tags",)
    carried = ("opens",)
    label_kind = "tags"
    headline = "f1"

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        return encoder_class(transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, config, "a token classifier")

    def learn_labels(self, names: Set[str], place: str) -> None:
        super().learn_labels(names, place)
        odd = sorted(name for name in names if not marks_entities([name]))
        # Parts of speech need no warning.
        if odd and (odd[0].isdecimal() or any(name.startswith("B-") for name in names)):
            log.warning("%s has tags that mark no entity, %s: f1 will count words, not entities", place, listed(odd))

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return _TaggedTexts(self, corpus)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        assert isinstance(text, _TaggedText)
        return Example(text.ids, {"tags": text.tags, "opens": sequence_label(int(text.opens_sentence))})

    def longest_text(self) -> Text:
        ids = super().longest_text().ids
        return _TaggedText(ids, tags=Targets(np.arange(len(ids)), np.zeros_like(ids)), opens_sentence=True)

    def figures(self, examples: Sequence[Example], guesses: np.ndarray) -> dict[str, float]:
        labels, names = self.labels_of(examples), list(self.classes)
        by_word = class_figures(labels, guesses, len(names))
        if not marks_entities(names):
            return by_word
        firsts = itertools.accumulate((len(example.targets["tags"].labels) for example in examples), initial=0)
        starts = {first for first, example in zip(firsts, examples, strict=False) if example.targets["opens"].labels[0]}
        true, guessed = ([names[number] for number in numbers.tolist()] for numbers in (labels, guesses))
        return {"accuracy": by_word["accuracy"]} | entity_figures(true, guessed, starts)


class _TaggedTexts:
    def __init__(self, task: Task, corpus: Corpus) -> None:
        self._task, self._corpus = task, corpus
        self._specials = 1 + task.vocabulary.has_start
        self._windows = np.fromiter(self._split(task.max_length - self._specials), (np.int64, 3))
        self.tokens_per_epoch: float = corpus.num_tokens + self._specials * len(self)

    def __len__(self) -> int:
        return len(self._windows)

    def length(self, index: int, epoch: int) -> int:
        _, begin, end = self._windows[index].tolist()
        return end - begin + self._specials

    def get(self, index: int, epoch: int) -> Text:
        sentence, begin, end = self._windows[index].tolist()
        starts, vocabulary = self._word_starts(sentence), self._task.vocabulary
        first, stop = starts.searchsorted([begin, end])
        names = label_of(*self._corpus.locate(sentence)).split(WORD_BREAK)
        assert len(names) == len(starts)
        labels = np.array([self._task.label_id(name) for name in names[first:stop]])
        tags = Targets(starts[first:stop] - begin + vocabulary.has_start, labels)
        return _TaggedText(wrap(vocabulary, self._corpus.tokens(begin, end)), tags=tags, opens_sentence=not first)

    def _word_starts(self, sentence: int) -> np.ndarray:
        begin, end = self._corpus.document(sentence)
        return np.array([begin, *self._corpus.sentence_breaks(begin, end, WORD_ENDS)])

    def _split(self, width: int) -> Iterator[tuple[int, int, int]]:
        for sentence in range(self._corpus.num_documents):
            begin, end = self._corpus.document(sentence)
            edges = np.append(self._word_starts(sentence), end) if end - begin > width else np.array([begin, end])
            at = 0
            while at < len(edges) - 1:
                stop = max(at + 1, int(edges.searchsorted(edges[at] + width, side="right")) - 1)
                yield sentence, edges[at], min(edges[stop], edges[at] + width)  # one word may be longer than a row
                at = stop
