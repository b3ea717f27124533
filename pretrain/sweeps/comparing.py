"""Which trials' validation losses compare, and scoring the models again where that makes them compare.

Validation examples follow from the text, the tokenizer, the objective, the length and `objective.eval_mask_rate`. The
seed and the settings of training's own masks play no part.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from pretrain.build.data import Data
from pretrain.build.inputs import Inputs
from pretrain.build.pair_tokens import is_masked_lm
from pretrain.config.experiment import Experiment, ModelConfig, TokenizerConfig
from pretrain.config.objective_settings import unused_keys
from pretrain.config.phases import phases_of
from pretrain.evaluation.standalone import evaluate, real_text
from pretrain.objectives.task import Task
from pretrain.storage.cache import digest
from pretrain.trials.trial import Trial

Metric = Literal["eval_loss", "common_eval_loss", "bits_per_byte"]

_SAMPLE_BYTES = 20_000
_IN_WORDS = {
    "objective": "objective",
    "vocabulary": "tokenizer",
    "text": "validation text",
    "length": "data.max_length",
    "mask_rate": "objective.eval_mask_rate",
}


@dataclass(frozen=True)
class Validation:
    """What a validation loss depends on, besides the model. sweep.json stores these fields."""

    objective: str
    vocabulary: str
    text: str
    length: int
    mask_rate: float
    is_masked_lm: bool
    files: str | None
    """Stands for `data.eval`, if bits per byte can be computed on it."""

    @classmethod
    def of(cls, experiment: Experiment, inputs: Inputs, data: Data) -> "Validation":
        objective, config, corpus = inputs.objective, experiment.objective, data.validation
        loss = digest([config.name, list(objective.weights), config.generator_size])
        if isinstance(objective, Task) and len(objective.terms) == 1 and (examples := data.eval_examples):
            # The same labels are predicted, however their texts are tokenized and cut.
            labels = objective.labels_of(list(examples.every())).tolist()
            return cls(loss, "", digest([experiment.data.eval, labels]), 0, 0.0, False, None)
        is_masked = is_masked_lm(type(objective))
        has_bytes = is_masked and all(real_text(inputs.files, name) for name in data.eval_sets)
        files = digest([experiment.data.eval, repr(inputs.files.options)]) if has_bytes else None
        text = digest([corpus.fingerprint, corpus.other_fingerprints, config.join_documents])
        vocabulary = inputs.vocabulary.fingerprint
        return cls(loss, vocabulary, text, objective.max_length, config.eval_mask_rate, is_masked, files)

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "Validation | None":
        return cls(**{field.name: stored[field.name] for field in fields(cls)}) if stored else None

    def group(self, metric: Metric) -> Hashable:
        """Trials compare by this metric if their groups are equal."""
        if metric == "bits_per_byte":
            return self.files
        scored = self.objective, self.vocabulary, self.text
        return scored if metric == "common_eval_loss" else (*scored, self.length, self.mask_rate)


@dataclass(frozen=True)
class Comparison:
    """Both mappings are by the trial's name. They differ if `data.eval` has changed since a trial finished."""

    metric: Metric
    logged: Mapping[str, Validation]
    """What its `eval_loss` is of."""
    present: Mapping[str, Validation]
    """What it would be scored on now."""

    @classmethod
    def of(cls, logged: Mapping[str, Validation], present: Mapping[str, Validation]) -> "Comparison":
        """By the plainest metric among those that leave the fewest groups."""
        metrics: list[Metric] = ["eval_loss", "common_eval_loss"]
        if all(one.files for one in present.values()):
            metrics.append("bits_per_byte")
        return min((cls(metric, logged, present) for metric in metrics), key=lambda one: len(set(one.groups.values())))

    @property
    def groups(self) -> dict[str, int]:
        """Each trial's, from 1."""
        validations, numbers = self.logged if self.metric == "eval_loss" else self.present, dict[Hashable, int]()
        return {name: numbers.setdefault(one.group(self.metric), len(numbers) + 1) for name, one in validations.items()}

    @property
    def note(self) -> str:
        """Empty if the validation losses compare as they are."""
        if len(set(self.groups.values())) > 1:
            differing = _differing(self.present)
            is_masked = all(one.is_masked_lm and not one.files for one in self.present.values())
            can_help = is_masked or not {"objective", "vocabulary"} & set(differing)
            remedy = "Repeat the command with one data.eval" if can_help else "Fine-tune their models"
            ending = f"only those within a group compare, and none is named best. {remedy} to compare all."
        elif differing := _differing(self.logged):
            same = "masks" if self.metric == "common_eval_loss" and self._unlabelled else "text"
            ending = f"their eval_loss does not compare. They are ranked by {self.metric}, for which each model is "
            ending += f"scored on the same {same}"
            ending += f", in sequences of up to {self._length} tokens." if self._unlabelled else "."
        else:
            return ""
        return f"The trials differ in their {' and '.join(map(_IN_WORDS.__getitem__, differing))}, so {ending}"

    def score(self, trial: Trial) -> float:
        """That of a finished trial, over all validation sets, each by its size."""
        trained, in_bytes = phases_of(trial.experiment)[-1].experiment, self.metric == "bits_per_byte"
        data, objective = trained.data, trained.objective
        if self.present[trial.name].length:
            data = replace(data, max_length=self._length)
            if "eval_mask_rate" not in unused_keys(objective.name):
                objective = replace(objective, eval_mask_rate=min(one.mask_rate for one in self._unlabelled))
        experiment = Experiment(
            model=ModelConfig(name=trained.output),  # which brings its own config and tokenizer
            tokenizer=TokenizerConfig(target=trained.tokenizer.target),
            data=data,
            objective=objective,
            device=trained.device,
            hang_timeout=trained.hang_timeout,
        )
        metric, size = ("bits_per_byte", "sample_bytes") if in_bytes else ("loss", "predictions")
        sets = evaluate(experiment, _SAMPLE_BYTES * in_bytes)[0].values()
        return sum(one[metric] * one[size] for one in sets) / sum(one[size] for one in sets)

    @property
    def _unlabelled(self) -> list[Validation]:
        return [one for one in self.present.values() if one.length]

    @property
    def _length(self) -> int:
        """Every model has been trained on these positions."""
        return min(one.length for one in self._unlabelled)


def _differing(validations: Mapping[str, Validation]) -> list[str]:
    differing = [name for name in _IN_WORDS if len({getattr(one, name) for one in validations.values()}) > 1]
    return [name for name in differing if name != "text" or "vocabulary" not in differing]  # text is known by tokens
