"""Small runs of the real `train`, on files that the doctor writes itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pretrain.config.experiment import DataConfig, Experiment, TokenizerConfig
from pretrain.distributed import Ranks
from pretrain.doctor.synthetic import spell, write_documents, write_vocabulary
from pretrain.metrics.callback import Callback


@dataclass(frozen=True)
class Scratch:
    ranks: Ranks
    own: Path
    """This rank's folder, for inputs."""
    shared: str
    """A folder or a URL that all ranks see, for the runs."""

    def vocabulary(self, size: int) -> Path:
        file = self.own / f"vocab-{size}.txt"
        return file if file.exists() else write_vocabulary(file, size)

    def experiment(self, name: str, texts: Sequence[np.ndarray], vocab_size: int, steps: int) -> Experiment:
        """Each text is one sequence, and none is kept for validation."""
        corpus = write_documents(self.own / f"{name}.jsonl", map(spell, texts))
        longest = max(map(len, texts)) + 2
        return Experiment(
            output=f"{self.shared}/{name}",
            tokenizer=TokenizerConfig(name=str(self.vocabulary(vocab_size))),
            data=DataConfig(train=str(corpus), holdout=0.0, max_length=longest, cache=str(self.own / "cache")),
            steps=steps,
            log_every=1,
            eval_every=0,
            device="cuda" if self.ranks.device.type == "cuda" else "cpu",
        )


@dataclass
class Recorder(Callback):
    """Only the main rank's gets any lines."""

    stop_after: int | None = None
    lines: list[Mapping[str, float]] = field(default_factory=list)

    def on_log(self, metrics: Mapping[str, float]) -> None:
        self.lines.append(metrics)

    def should_stop(self) -> bool:
        return len(self.lines) == self.stop_after

    def series(self, key: str) -> list[float]:
        return [line[key] for line in self.lines]
