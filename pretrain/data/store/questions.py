"""Questions in the token store: finding their answers' tokens, and reading them back."""

from collections.abc import Iterable, Iterator

import numpy as np

from pretrain.data.readers.base import Passage
from pretrain.data.readers.squad import Question
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.labels import label_of
from pretrain.data.store.tokenizing import Encoded, TextEncoder
from pretrain.errors import UserError
from pretrain.tokenization.encoders import Encoder, FastEncoder


class QuestionEncoder(TextEncoder):
    """It adds the answer's tokens to each label, so that training needs no tokenizer."""

    def _encode_batch(self, batch: list[Passage]) -> Encoded:
        offsets, located = offsets_in(self.encoder, (passage.text for passage in batch)), []
        for passage in batch:
            question = Question.from_label(str(passage.label))
            for start, text in question.answers[:1]:
                question = question._replace(tokens=_tokens_of(start, start + len(text), offsets[passage.text]))
            located.append(passage._replace(label=question.to_label()))
        return super()._encode_batch(located)


def offsets_in(encoder: Encoder, contexts: Iterable[str]) -> dict[str, np.ndarray]:
    """For each different context, a row for each token: its first character, and the one after its last."""
    assert isinstance(encoder, FastEncoder)
    distinct = list(dict.fromkeys(contexts))
    encodings = encoder.backend.encode_batch(distinct, add_special_tokens=False)
    return {text: np.array(one.offsets, np.int64).reshape(-1, 2) for text, one in zip(distinct, encodings, strict=True)}


def _tokens_of(start: int, end: int, offsets: np.ndarray) -> tuple[int, int] | None:
    """None if the tokenizer drops all of those characters."""
    inside = np.flatnonzero((offsets[:, 0] < end) & (offsets[:, 1] > start))
    return (int(inside[0]), int(inside[-1])) if len(inside) else None


def question_at(corpus: Corpus, index: int) -> Question:
    try:
        return Question.from_label(label_of(*corpus.locate(index)))
    except (ValueError, TypeError):
        raise UserError(
            "objective.name: qa needs questions with their answers, but the data is tokenized for another objective.",
            "Name a file of questions, or prepare one with this objective.",
        ) from None


def questions_in(corpus: Corpus) -> Iterator[Question]:
    return (question_at(corpus, index) for index in range(corpus.num_documents))
