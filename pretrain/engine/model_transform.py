"""The interface for changing a model while it trains, as compression does. The base class changes nothing."""

from collections.abc import Iterable

import torch
import transformers

from pretrain.engine.state import ShardedState, Slice, TensorSource

Weights = dict[str, torch.Tensor]


class ModelTransform:
    """All ranks call every method except `unwrap`."""

    def wrap(self, model: transformers.PreTrainedModel) -> None:
        """Change the stock model in place, before the engine gets it."""

    def plan(self, steps: int) -> str | None:
        """Adapt to a run of about this many steps. Returns a message for the user, if there is one."""
        return None

    def before_step(self, step: int, state: ShardedState) -> None:
        """`step` counts from 1."""

    def metrics(self, state: ShardedState) -> dict[str, float]:
        """Extra metrics for a logged step."""
        return {}

    def slices(self) -> Iterable[Slice]:
        """This rank's shard of what a checkpoint must hold, besides parameters."""
        return ()

    def restore(self, source: TensorSource, step: int) -> None:
        """Load what `slices` returned after that step."""

    def unwrap(
        self, config: transformers.PreTrainedConfig, weights: Weights
    ) -> tuple[transformers.PreTrainedConfig, Weights]:
        """The stock model that computes what the wrapped one does."""
        return config, weights
