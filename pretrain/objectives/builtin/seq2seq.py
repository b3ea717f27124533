"""What the objectives of encoder-decoder models share."""

import numpy as np
import transformers

from pretrain.models.batch import Example, Targets
from pretrain.objectives.base import Objective, unfit_model
from pretrain.objectives.texts.windows import Text


class SequenceToSequence(Objective):
    terms = ("lm",)
    shortest = 5
    reads_any_examples = False
    _start_id: int | None = None

    @property
    def label_share(self) -> float:
        return 0.6

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        if not config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            raise unfit_model(config, "an encoder-decoder", "t5-small or bart-base")
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        self._start_id = getattr(config, "decoder_start_token_id", None)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        assert text.target is not None
        return self.example(text.ids, text.target)

    def example(self, source: np.ndarray, target: np.ndarray) -> Example:
        """A trained BART starts its decoder on another token than the target's first, and predicts that too."""
        start = self.target_vocabulary.cls_id if self._start_id is None else self._start_id
        starts_already = self.target_vocabulary.has_start and target[0] == start and len(target) > 1
        ids = target if starts_already else np.concatenate([[start], target])
        return Example(source, {"lm": Targets(np.arange(len(ids) - 1), ids[1:])}, decoder_ids=ids[:-1])

    def largest_example(self) -> Example:
        return self.example(self.longest_text().ids, np.full(self.max_length, self.target_vocabulary.sep_id)[1:])

    def filler(self) -> Example:
        return Example(super().filler().input_ids, decoder_ids=np.array([self.target_vocabulary.sep_id]))
