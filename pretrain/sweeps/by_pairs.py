"""Ranking a sweep's trials by minimal pairs, whose accuracy compares between tokenizers, lengths and objectives."""

from collections.abc import Sequence
from dataclasses import dataclass

from pretrain.build.minimal_pairs import KEY, read_pairs
from pretrain.config.experiment import DataConfig, Experiment, ModelConfig, as_list
from pretrain.config.phases import phases_of
from pretrain.errors import UserError
from pretrain.evaluation.standalone import evaluate_pairs
from pretrain.metrics.keys import PAIRS_ACCURACY
from pretrain.trials.trial import Trial


@dataclass(frozen=True)
class PairComparison:
    """It takes the place of a `Comparison`."""

    groups: dict[str, int]
    metric: str = PAIRS_ACCURACY
    note: str = ""

    def score(self, trial: Trial) -> float:
        """The model is scored again, since the pairs may have been named or changed after it was trained."""
        trained, data = trial.experiment, _last_data(trial.experiment)
        experiment = Experiment(
            model=ModelConfig(name=trained.output),
            data=DataConfig(cache=data.cache),
            device=trained.device,
            hang_timeout=trained.hang_timeout,
        )
        return evaluate_pairs(experiment, read_pairs(data.minimal_pairs, data, data.pairs_per_set, key=KEY))["accuracy"]


def check_same_pairs(experiments: Sequence[Experiment]) -> None:
    named = {(tuple(as_list(data.minimal_pairs)), data.pairs_per_set) for data in map(_last_data, experiments)}
    if len(named) > 1 or not all(files for files, _ in named):
        raise UserError(
            f"--metric {PAIRS_ACCURACY} needs the same minimal pairs in every trial's last phase.",
            f"Set {KEY}, and vary neither it nor data.pairs_per_set.",
        )


def _last_data(experiment: Experiment) -> DataConfig:
    return phases_of(experiment)[-1].experiment.data
