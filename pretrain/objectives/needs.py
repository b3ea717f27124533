"""What an objective needs from the data and the tokenizer."""

from dataclasses import dataclass
from typing import Literal

from pretrain.config.objective_settings import ObjectiveConfig
from pretrain.errors import UserError
from pretrain.tokenization.fitting import Layout
from pretrain.tokenization.tokenizer import Vocabulary


@dataclass(frozen=True, kw_only=True)
class DataNeeds:
    min_length: int = 3
    """The smallest `data.max_length`."""
    default_limit: int | None = None
    """The most that `data.max_length` becomes when the records decide, if the model takes more."""
    sentences: bool = False
    layout: Layout = "wrapped"
    column: Literal["label", "target"] | None = None
    """The column that each record must have beside its text."""
    label_kind: Literal["class", "classes", "number", "tags", "answers", "pairs"] | None = None
    mask_token: bool = False
    sentinels: bool = False
    accepts_words_column: bool = True
    accepts_any_preprocessed: bool = False
    """Whether preprocessed examples will do that were made for another objective."""

    def check_vocabulary(self, vocabulary: Vocabulary, config: ObjectiveConfig) -> None:
        if self.mask_token and vocabulary.mask_id is None:
            raise unmet_need(config, "a mask token, which the tokenizer lacks", "Use a masked LM's tokenizer.")
        if self.sentinels and len(vocabulary.sentinels) < 2:
            need = "sentinels (<extra_id_0>, <extra_id_1> and so on), which the tokenizer lacks"
            raise unmet_need(config, need, "Use T5's tokenizer, or leave tokenizer.name out to train one.")


def unmet_need(config: ObjectiveConfig, need: str, remedy: str) -> UserError:
    return UserError(f"objective.name: {config.name} needs {need}.", remedy)
