"""Gap sentences, as in PEGASUS: some sentences each become one mask token, and the decoder writes them out."""

import numpy as np

from pretrain.data.store.corpus import Corpus
from pretrain.objectives.builtin.seq2seq import SequenceToSequence
from pretrain.objectives.texts.sentences import Sentences, SentenceTexts
from pretrain.objectives.texts.windows import Texts
from pretrain.storage.cache import Cache

_GAP_SHARE = 0.3


class GapSentences(SequenceToSequence):
    default_model = "pegasus-tiny"
    needs_sentences = True
    takes_words_column = False
    needs_mask_token = True

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return SentenceTexts(self, self._arrange, corpus, seed, cache)

    def _arrange(self, sentences: Sentences, rng: np.random.Generator) -> tuple[Sentences, Sentences]:
        order = range(len(sentences)) if self.config.gap_sentences == "lead" else rng.permutation(len(sentences))
        gaps = sorted(order[: max(1, round(_GAP_SHARE * len(sentences)))])
        gap = np.array([self.vocabulary.mask_id])
        return [gap if n in gaps else sentence for n, sentence in enumerate(sentences)], [sentences[n] for n in gaps]
