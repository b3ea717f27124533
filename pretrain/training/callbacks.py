"""What a program can see of a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Result:
    output: Path
    """The run's folder, with `model/` in it if the run finished. For a URL, the local folder that was copied there."""
    finished: bool
    """False if the run was stopped early. The same experiment then resumes it."""
    step: int
    tokens: int
    eval_loss: float | None
    """At the last step, if it had an evaluation."""


class Callback:
    """Override any of these. They are called on the main rank only, between steps."""

    def on_log(self, metrics: Mapping[str, float]) -> None:
        """Gets a step's line of metrics.jsonl."""

    def on_evaluation(self, metrics: Mapping[str, float]) -> None:
        """Gets an evaluation's line of metrics.jsonl."""

    def on_checkpoint(self, location: str) -> None:
        """Gets the path or the URL of a checkpoint, once it is complete."""

    def should_stop(self) -> bool:
        """Asked before each step. True makes all ranks save and stop."""
        return False
