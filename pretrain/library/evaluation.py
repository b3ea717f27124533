"""`pretrain.evaluate`."""

from collections.abc import Sequence
from operator import attrgetter
from os import PathLike
from typing import Any

from pretrain.config.config_file import KEYS
from pretrain.config.experiment import Experiment
from pretrain.config.layers import set_key
from pretrain.errors import UserError
from pretrain.evaluation.embedding_request import EmbeddingRequest
from pretrain.evaluation.inheritance import inherit_from_run
from pretrain.evaluation.minimal_pairs import Scoring
from pretrain.evaluation.pair_request import PairRequest
from pretrain.evaluation.requested import evaluate_requested
from pretrain.library.arguments import check_whole_number, for_model, name_objective
from pretrain.library.objects import name_data


def evaluate(
    model: Any,
    experiment: Experiment | None = None,
    *,
    eval_data: Any = None,
    tokenizer: Any = None,
    objective: str | None = None,
    sample_bytes: int = 20_000,
    minimal_pairs: str | PathLike | Sequence[str | PathLike] | None = None,
    pairs_per_set: int | None = None,
    skip_pairs: int = 0,
    pair_columns: tuple[str | int, str | int] | None = None,
    pair_scoring: Scoring = "pll",
    similarity: str | PathLike | None = None,
    retrieval: str | PathLike | None = None,
    truncate_dim: int | None = None,
) -> dict[str, Any]:
    """The metrics of a run, a checkpoint, a folder, a hub id or a model object, as `pretrain evaluate --json` has them.

    A run is scored with its own data and objective, except where `experiment` differs from the defaults. With
    `minimal_pairs`, `similarity` or `retrieval`, only those are scored, unless `eval_data` or `data.eval` names text.
    """
    check_whole_number("sample_bytes", sample_bytes, least=0)
    check_whole_number("skip_pairs", skip_pairs, least=0)
    for name, count in (("pairs_per_set", pairs_per_set), ("truncate_dim", truncate_dim)):
        if count is not None:
            check_whole_number(name, count, least=1)
    for name, path in (("similarity", similarity), ("retrieval", retrieval)):
        if not isinstance(path, str | PathLike | None):
            raise UserError(f"{name} is a {type(path).__name__}.", "Save the data, and give its path.")
    embeddings = EmbeddingRequest(str(similarity or "") or None, str(retrieval or "") or None, truncate_dim)
    request = PairRequest(_paths(minimal_pairs), pairs_per_set, skip_pairs, pair_columns, pair_scoring)
    experiment, given = for_model(model, experiment, None, None, tokenizer)

    def inherit() -> bool:
        return with_runs_settings(experiment, name_objective(experiment, objective), eval_data)

    has_eval_data = eval_data is not None
    return evaluate_requested(experiment, request, embeddings, sample_bytes, inherit, given, has_eval_data).as_report()


def with_runs_settings(
    experiment: Experiment, finds_objective: bool, eval_data: Any = None, reads_train: bool = True
) -> bool:
    """Changes the experiment, and returns whether the objective is still to be detected."""

    def layered(inherited: dict[str, Any]) -> Experiment:
        result = Experiment()
        own = {key: value for key in KEYS if (value := attrgetter(key)(experiment)) != attrgetter(key)(result)}
        own["objective.name"] = inherited["objective.name"] if finds_objective else experiment.objective.name
        for key, value in (inherited | own).items():
            set_key(result, key, value)
        name_data(result.data, None, eval_data)  # only now is the run's data.text_column known
        return result

    if inherit_from_run(experiment, finds_objective, layered, reads_train):
        return False
    name_data(experiment.data, None, eval_data)
    return finds_objective


def _paths(files: Any) -> list[str] | None:
    entries = list(files) if isinstance(files, list | tuple) else [files]
    if files is not None and not all(isinstance(entry, str | PathLike) for entry in entries):
        raise UserError("minimal_pairs is not a path or a list of paths.", "Save the pairs as JSON Lines, and name it.")
    return None if files is None else list(map(str, entries))
