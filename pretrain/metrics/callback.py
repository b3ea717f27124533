"""The callback that users subclass. The trackers are one too."""

from collections.abc import Mapping


class Callback:
    """Override any of these methods. They run between steps on the first rank only, and so must not communicate."""

    def on_log(self, metrics: Mapping[str, float]) -> None:
        """Gets a step's line of metrics.jsonl."""

    def on_evaluation(self, metrics: Mapping[str, float]) -> None:
        """Gets an evaluation's line of metrics.jsonl."""

    def on_checkpoint(self, location: str) -> None:
        """Gets the path or the URL of a checkpoint, once it is complete."""

    def should_stop(self) -> bool:
        """Is asked before each step. True makes all ranks save and stop."""
        return False
