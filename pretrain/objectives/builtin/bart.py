"""Denoising, as in BART: the sentences are shuffled and masked, and the decoder restores the text."""

import numpy as np

from pretrain.data.store.corpus import Corpus
from pretrain.models.batch import Example
from pretrain.objectives.builtin.seq2seq import SequenceToSequence
from pretrain.objectives.texts.sentences import Sentences, SentenceTexts
from pretrain.objectives.texts.windows import Text, Texts
from pretrain.storage.cache import Cache


class Denoising(SequenceToSequence):
    default_model = "bart-tiny"
    needs_sentences = True
    takes_words_column = False
    needs_mask_token = True
    default_masking = "span"

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return SentenceTexts(self, _shuffled, corpus, seed, cache)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        assert text.target is not None
        source, _ = self.mask(text, rng)
        is_mask = source == self.vocabulary.mask_id
        return self.example(source[np.concatenate([[True], ~(is_mask[1:] & is_mask[:-1])])], text.target)


def _shuffled(sentences: Sentences, rng: np.random.Generator) -> tuple[Sentences, Sentences]:
    return [sentences[number] for number in rng.permutation(len(sentences))], sentences
