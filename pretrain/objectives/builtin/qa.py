"""Extractive question answering: the first and the last token of the answer, in each window of the context."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

from pretrain.data.readers.squad import Question
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.questions import offsets_in, questions_in
from pretrain.errors import UserError
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.given import HAS_NULL_LABEL
from pretrain.models.packed import PackedModel
from pretrain.objectives.answer_metrics import answer_metrics
from pretrain.objectives.head import Head, Predictions, per_sequence
from pretrain.objectives.needs import DataNeeds, unmet_need
from pretrain.objectives.task import Task
from pretrain.objectives.texts.base import Text, Texts
from pretrain.objectives.texts.questions import Place, QuestionTexts, Windowing, WindowText
from pretrain.storage.cache import Cache
from pretrain.tokenization.encoders import encoder_of

_NO_TOKEN = -1e4
"""The logit of a position beyond a sequence's end. Its probability is exactly 0."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Window(Example):
    place: Place


class Answer(NamedTuple):
    text: str
    """Empty if the context is judged to hold no answer."""
    start: int | None
    end: int | None
    """In the context's characters."""
    score: float
    """The best span's start logit plus its end logit."""
    null_score: float
    """The same for the first token, in the window where that is lowest."""


class _SpanHead(Head):
    models = transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING
    description = "an encoder with a span head"

    def predict(self, model: PackedModel, batch: PackedBatch) -> Predictions:
        """Two rows for each sequence, for the start and for the end. The classes are the sequence's own positions."""
        positions, width = batch.position_ids, batch.boundaries.longest
        output = model(batch, torch.arange(len(positions), device=positions.device))
        logits = torch.cat([output.start_logits, output.end_logits]).float()
        places = ((positions == 0).cumsum(0) - 1) * width + positions
        rows = logits.new_full((2, len(batch.boundaries.lengths) * width), _NO_TOKEN).index_copy(1, places, logits)
        return {"span": per_sequence(rows.view(2, -1, width).transpose(0, 1).flatten(0, 1), batch, "span")}


class QuestionAnswering(Task):
    needs = DataNeeds(min_length=8, default_limit=384, column="label", label_kind="answers")
    texts_class = QuestionTexts
    head_class = _SpanHead
    terms = ("span",)
    length_change: int | None = 0
    main_metric = "f1"
    _knows_unanswerable = False

    def use_tokenizer(self, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        if not tokenizer.is_fast:
            need = f"the characters of each token, which {type(tokenizer).__name__} does not give"
            raise unmet_need(self.config, need, "Use a model whose tokenizer has a tokenizer.json.")
        self._encoder = encoder_of(tokenizer)

    def inherit(self, fields: Mapping[str, Any]) -> None:
        self._knows_unanswerable = bool(fields.get(HAS_NULL_LABEL))

    def adopt_labels(self) -> None:
        """A span head has no classes."""

    def learn_questions(self, corpus: Corpus, source: str) -> None:
        kinds = {bool(question.answers) for question in questions_in(corpus)}
        if True not in kinds:
            raise UserError(f"No question in {source} has an answer.", "Train on a file that has answers.")
        self._knows_unanswerable = False in kinds

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        config.id2label, config.label2id = {0: "LABEL_0", 1: "LABEL_1"}, {"LABEL_0": 0, "LABEL_1": 1}
        config.problem_type = None  # the model may have been a classifier
        setattr(config, HAS_NULL_LABEL, self._knows_unanswerable)

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        texts = QuestionTexts(self, corpus, seed, cache)
        if count := texts.windowing.cut_questions:
            some = f"{count:,} of {corpus.num_documents:,}"
            log.warning("%s questions are cut, to leave their contexts half of %d tokens", some, self.max_length)
        return texts

    def corrupt(self, text: Text, rng: np.random.Generator) -> Window:
        """A window that lacks the answer, or a part of it, points at its first token."""
        assert isinstance(text, WindowText)
        (question, begin, positions), labels = text.place, np.zeros(2, np.int64)
        if question.tokens:
            first, last = (token - begin + positions.start for token in question.tokens)
            labels[:] = (first, last) if positions.start <= first and last < positions.stop else 0
        return Window(text.ids, {"span": Targets(np.zeros(2, np.int64), labels)}, text.second_segment, place=text.place)

    def longest_text(self) -> Text:
        return WindowText(super().longest_text().ids, place=Place(Question("", "", []), 0, slice(0, 0)))

    def predictions(self, logits: torch.Tensor) -> torch.Tensor:
        """The logits, since an answer is chosen across windows. All rows are equally long."""
        return functional.pad(logits, (0, self.max_length - logits.shape[1]), value=_NO_TOKEN)

    def windows_of(self, question: str, context: str) -> list[Window]:
        """The examples for a question that is in no corpus."""
        asked, tokens = (np.array(ids, np.int64) for ids in self._encoder.ids([question.strip(), context]))
        windowing, record = Windowing(self, np.array([len(asked)]), np.array([len(tokens)])), Question("", context, [])
        texts = (windowing.text(0, number, record, asked, tokens) for number in range(windowing.counts[0]))
        return [self.corrupt(text, np.random.default_rng(0)) for text in texts]

    def answers(self, examples: Sequence[Example], logits: np.ndarray, has_unanswerable: bool = False) -> list[Answer]:
        """For each question, from all of its windows and their `predictions`.

        An answer may be empty if some of these questions are known to be unanswerable, or some in training were.
        """
        places = _places(examples)
        firsts = [number for number, place in enumerate(places) if not place.begin]
        offsets = offsets_in(self._encoder, (places[first].question.context for first in firsts))
        threshold, found = self.config.null_threshold, []
        if threshold is None:
            threshold = 0.0 if self._knows_unanswerable or has_unanswerable else math.inf
        for first, stop in itertools.pairwise([*firsts, len(places)]):
            own, context = logits[2 * first : 2 * stop].reshape(stop - first, 2, -1), places[first].question.context
            score, span = max(map(self._best_span, places[first:stop], own), key=lambda best: best[0])
            null_score = float(own[:, :, 0].sum(1).min())
            if not span or null_score - score > threshold:
                found.append(Answer("", None, None, score, null_score))
                continue
            start, end = int(offsets[context][span[0], 0]), int(offsets[context][span[1], 1])
            text = context[start:end].strip()  # a token may include the space before it
            start = context.index(text, start)
            found.append(Answer(text, start, start + len(text), score, null_score))
        return found

    def metrics(self, examples: Sequence[Example], predictions: np.ndarray) -> dict[str, float]:
        golds = [[text for _, text in place.question.answers] for place in _places(examples) if not place.begin]
        answers = self.answers(examples, predictions, has_unanswerable=not all(golds))
        return answer_metrics(golds, [answer.text for answer in answers])

    def labels_of(self, examples: Sequence[Example]) -> np.ndarray:
        """The characters at which the answers start, which do not depend on the tokenizer."""
        questions = [place.question for place in _places(examples) if not place.begin]
        return np.array([start for question in questions for start, _ in question.answers])

    def _best_span(self, place: Place, logits: np.ndarray) -> tuple[float, tuple[int, int] | None]:
        """Its score, and its first and last token in the context."""
        starts, ends = logits[:, place.positions]
        if not (longest := min(self.config.max_answer_length, len(starts))):
            return -math.inf, None
        scores = starts[:, None] + sliding_window_view(np.append(ends, np.full(longest - 1, -np.inf)), longest)
        first, more = divmod(int(np.nan_to_num(scores, nan=-np.inf).argmax()), longest)
        return float(scores[first, more]), (place.begin + first, place.begin + first + more)


def _places(examples: Sequence[Example]) -> list[Place]:
    return [example.place for example in examples if isinstance(example, Window)]
