"""What a run asks of something that changes its model while it trains. This one changes nothing."""

from collections.abc import Iterable

import torch
import transformers

from pretrain.engine.state import ShardedState, Slice, TensorSource

Weights = dict[str, torch.Tensor]


class ModelTransform:
    """All ranks call each method, but for `unwrap`."""

    def wrap(self, model: transformers.PreTrainedModel) -> None:
        """Change the stock model in place, before the engine gets it."""

    def plan(self, steps: int) -> str | None:
        """Fit in with a run of about this many steps. Returns what the user should know of that."""
        return None

    def before_step(self, step: int, state: ShardedState) -> None:
        """`step` counts from 1."""

    def figures(self, state: ShardedState) -> dict[str, float]:
        """For a logged step's line."""
        return {}

    def slices(self) -> Iterable[Slice]:
        """This rank's share of what a checkpoint must hold, besides parameters."""
        return ()

    def restore(self, source: TensorSource, step: int) -> None:
        """Take up what `slices` gave after that step."""

    def unwrap(
        self, config: transformers.PreTrainedConfig, weights: Weights
    ) -> tuple[transformers.PreTrainedConfig, Weights]:
        """The stock model that computes what the wrapped one does."""
        return config, weights
