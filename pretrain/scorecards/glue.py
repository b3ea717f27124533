"""The tasks in GLUE's folders. Its test files have no labels, so the dev files take their place."""

from pathlib import Path
from typing import Any

from pretrain.errors import UserError

_METRICS = {
    "cola": "matthews",
    "sst-2": "accuracy",
    "mrpc": "f1",
    "sts-b": "spearman",
    "qqp": "f1",
    "mnli": "accuracy",
    "qnli": "accuracy",
    "rte": "accuracy",
    "wnli": "accuracy",
}
_MNLI_FILES = {"mnli-matched": "dev_matched.tsv", "mnli-mismatched": "dev_mismatched.tsv"}


def glue_tasks(folder: Path) -> dict[str, dict[str, Any]]:
    """As a suite would list them. `folder` is glue_data, or one task's folder in it."""
    if not folder.is_dir():
        raise UserError(f"glue: {folder} is not a folder.", "A relative path starts from the suite's folder.")
    found = {path.name.lower(): path for path in (folder, *folder.iterdir()) if path.is_dir()}
    tasks = {}
    for name in (name for name in _METRICS if name in found):
        shared = {"train": str(found[name] / "train.tsv"), "metric": _METRICS[name]}
        shared["objective.name"] = "regression" if name == "sts-b" else "cls"
        for task, file in (_MNLI_FILES if name == "mnli" else {name: "dev.tsv"}).items():
            tasks[task] = shared | {"test": str(found[name] / file)}
    if not tasks:
        raise UserError(f"glue: {folder} holds none of GLUE's tasks.", "Name glue_data, or a folder such as its RTE.")
    return tasks
