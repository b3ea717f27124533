"""The training state that checkpoint.json and run.json both store. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any

from pretrain.checkpoints.state_migration import migrate_state
from pretrain.config.durations import Progress

FORMAT = 2
"""Of both files. To change a stored key, raise it and add a step to `migrate_state`."""


@dataclass(frozen=True, kw_only=True)
class RunState:
    """All that a run needs to resume, besides tensors."""

    progress: Progress
    identity: dict[str, Any]
    """What the run was trained on and with. It holds the seed, which with the step determines every rng."""
    updates: int
    """Steps that were not skipped."""
    next_lr: float
    loss_scale: dict[str, float] | None = None
    guard: dict[str, float] = field(default_factory=dict)
    eval_loss: float | None = None
    """None unless this step had an evaluation."""
    best_eval_loss: float | None = None
    is_permanent: bool = False

    def recorded(self, key: str) -> Any:
        """A value of the identity, such as that of `objective.name` or `data.tokens`."""
        (value,) = (facts[key] for section, facts in self.identity.items() if section != "model" and key in facts)
        return value

    @property
    def is_compressing(self) -> bool:
        """If so, the weights with stock names are no model by themselves: see `compress.merging.merge_checkpoint`."""
        return bool(self.recorded("compress.width"))

    def to_json(self) -> dict[str, Any]:
        return {
            "progress": {
                "steps": self.progress.steps,
                "examples": self.progress.examples,
                "tokens": self.progress.tokens,
                "source_tokens": self.progress.source_tokens,
                "skipped_examples": self.progress.skipped_examples,
            },
            "identity": self.identity,
            "updates": self.updates,
            "next_lr": self.next_lr,
            "loss_scale": self.loss_scale,
            "guard": self.guard,
            "eval_loss": self.eval_loss,
            "best_eval_loss": self.best_eval_loss,
            "is_permanent": self.is_permanent,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], version: int) -> "RunState":
        state = migrate_state(stored, version)
        return cls(
            progress=Progress(
                steps=state["progress"]["steps"],
                examples=state["progress"]["examples"],
                tokens=state["progress"]["tokens"],
                source_tokens=state["progress"]["source_tokens"],
                skipped_examples=state["progress"]["skipped_examples"],
            ),
            identity=state["identity"],
            updates=state["updates"],
            next_lr=state["next_lr"],
            loss_scale=state["loss_scale"],
            guard=state["guard"],
            eval_loss=state["eval_loss"],
            best_eval_loss=state["best_eval_loss"],
            is_permanent=state["is_permanent"],
        )
