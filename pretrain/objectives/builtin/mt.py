"""Translation, perhaps into a vocabulary of its own."""

import transformers

from pretrain.data.store.corpus import Corpus
from pretrain.objectives.builtin.seq2seq import SequenceToSequence
from pretrain.objectives.texts.records import RecordTexts
from pretrain.objectives.texts.windows import Texts
from pretrain.storage.cache import Cache


class Translation(SequenceToSequence):
    default_model = "marian-tiny"
    needs_column = "target"

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        target = self.target_vocabulary
        if target.fingerprint != self.vocabulary.fingerprint:
            if config.model_type != "marian" or target.pad_id != self.vocabulary.pad_id:
                raise self.refusal(
                    "a Marian model and one padding id for two tokenizers", "Use marian-base, or one tokenizer."
                )
            config.share_encoder_decoder_embeddings, config.decoder_vocab_size = False, target.size
            config.decoder_start_token_id = config.bos_token_id = target.cls_id
            config.eos_token_id = config.forced_eos_token_id = target.sep_id
        elif not getattr(config, "share_encoder_decoder_embeddings", True):
            raise self.refusal("the tokenizer of this model's decoder", "Name it in tokenizer.target.")
        super().configure(config)

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return RecordTexts(self, corpus, is_one_sequence=False)
