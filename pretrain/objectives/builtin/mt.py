"""Translation, optionally into a separate target vocabulary."""

import transformers

from pretrain.objectives.builtin.seq2seq import SequenceToSequence
from pretrain.objectives.needs import DataNeeds, unmet_need
from pretrain.objectives.texts.records import RecordTexts


class _Translations(RecordTexts):
    is_one_sequence = False


class Translation(SequenceToSequence):
    needs = DataNeeds(min_length=5, column="target")
    texts_class = _Translations
    default_model = "marian-tiny"

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        target = self.target_vocabulary
        if target.fingerprint != self.vocabulary.fingerprint:
            if config.model_type != "marian" or target.pad_id != self.vocabulary.pad_id:
                remedy = "Use marian-base, or one tokenizer."
                raise unmet_need(self.config, "a Marian model and one padding id for two tokenizers", remedy)
            config.share_encoder_decoder_embeddings, config.decoder_vocab_size = False, target.size
            config.decoder_start_token_id = config.bos_token_id = target.cls_id
            config.eos_token_id = config.forced_eos_token_id = target.sep_id
        elif not getattr(config, "share_encoder_decoder_embeddings", True):
            raise unmet_need(self.config, "the tokenizer of this model's decoder", "Name it in tokenizer.target.")
        super().configure(config)
