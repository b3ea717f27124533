"""`pretrain.predict`."""

import os
from typing import Any

from pretrain.config.experiment import Experiment
from pretrain.errors import UserError
from pretrain.library.arguments import check_whole_number, for_model, name_objective
from pretrain.library.evaluation import with_runs_settings
from pretrain.library.objects import is_name
from pretrain.library.records import as_files
from pretrain.prediction import run


def predict(
    model: Any,
    data: Any,
    experiment: Experiment | None = None,
    *,
    output: str | os.PathLike | None = None,
    tokenizer: Any = None,
    objective: str | None = None,
    id_column: str | None = None,
    top_k: int | None = None,
) -> Any:
    """A list with a dictionary for each record of `data`: a path, a list of texts or records, or a dataset.

    With `output`, the predictions go to that file instead, and the result is what `pretrain predict --json` prints.
    """
    if top_k is not None:
        check_whole_number("top_k", top_k, least=1)
    if output is not None and not is_name(output):
        raise UserError(f"output is a {type(output).__name__}.", "Pass a path, such as predictions.jsonl.")
    experiment, given = for_model(model, experiment, None, None, tokenizer)
    finds_objective = with_runs_settings(experiment, name_objective(experiment, objective), reads_train=False)
    file, *others = as_files(data, "data", experiment.data)
    if others:
        raise UserError(f"data is a list of {1 + len(others):,} files.", "Pass one at a time.")
    request = run.Request(file, None if output is None else os.fspath(output), id_column, top_k)
    summary, predictions = run.predict(experiment, request, finds_objective, given)
    return predictions if output is None else summary
