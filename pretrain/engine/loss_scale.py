"""The loss scale, which keeps fp16 gradients from underflowing. Its settings mean the same as DeepSpeed's."""

from dataclasses import dataclass


@dataclass
class LossScale:
    value: float
    window: int | None = None
    """The number of consecutive steps without overflow after which the scale doubles. None for a static scale."""
    hysteresis: int = 1
    """The scale halves at each overflow from this one on, counted since the scale last rose."""
    consecutive: bool = False
    """Count only consecutive overflows."""
    minimum: float = 1.0
    clean_steps: int = 0
    overflows: int = 0

    @property
    def can_fall(self) -> bool:
        return self.window is not None and self.value > self.minimum

    def update(self, overflowed: bool) -> None:
        if self.window is None:
            return
        if overflowed:
            self.clean_steps = 0
            self.overflows += 1
            if self.overflows >= self.hysteresis:
                self.value = max(self.value / 2, self.minimum)
            return
        self.clean_steps += 1
        if self.consecutive:
            self.overflows = 0
        if self.clean_steps >= self.window:
            self.value, self.clean_steps, self.overflows = self.value * 2, 0, 0

    def state(self) -> dict[str, float] | None:
        if self.window is None:
            return None
        return {"value": self.value, "clean_steps": self.clean_steps, "overflows": self.overflows}

    def restore(self, state: dict[str, float] | None) -> None:
        if state and self.window is not None:
            self.value = state["value"]
            self.clean_steps, self.overflows = int(state["clean_steps"]), int(state["overflows"])
