"""The temporary folders and experiments of the doctor's training runs."""

import shutil
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pretrain.config.experiment import DataConfig, Experiment, TokenizerConfig
from pretrain.distributed import Ranks
from pretrain.doctor.synthetic import spell, write_documents, write_vocabulary
from pretrain.errors import PretrainError
from pretrain.metrics.callback import Callback
from pretrain.storage.remote import is_url
from pretrain.storage.remote_folder import RemoteFolder
from pretrain.storage.visibility import existing_parent


@dataclass(frozen=True)
class Scratch:
    ranks: Ranks
    inputs: Path
    """This rank's folder for corpora and vocabularies."""
    shared: str
    """A folder or a URL that all ranks see, for the runs."""

    def vocabulary(self, size: int) -> Path:
        file = self.inputs / f"vocab-{size}.txt"
        return file if file.exists() else write_vocabulary(file, size)

    def experiment(self, name: str, texts: Sequence[np.ndarray], vocab_size: int, steps: int) -> Experiment:
        """Each text is one sequence, and none is kept for validation."""
        corpus = write_documents(self.inputs / f"{name}.jsonl", map(spell, texts))
        longest = max(map(len, texts)) + 2
        return Experiment(
            output=f"{self.shared}/{name}",
            tokenizer=TokenizerConfig(name=str(self.vocabulary(vocab_size))),
            data=DataConfig(train=str(corpus), holdout=0.0, max_length=longest, cache=str(self.inputs / "cache")),
            steps=steps,
            log_every=1,
            eval_every=0,
            device="cuda" if self.ranks.device.type == "cuda" else "cpu",
        )


@dataclass
class MetricsRecorder(Callback):
    """Collects the logged metrics, which only the main rank gets."""

    stop_after: int | None = None
    lines: list[Mapping[str, float]] = field(default_factory=list)

    def on_log(self, metrics: Mapping[str, float]) -> None:
        self.lines.append(metrics)

    def should_stop(self) -> bool:
        return len(self.lines) == self.stop_after


def choose_shared_folder(output: str | None) -> str:
    """Few hosts share /tmp, so checkpoints go beside the output, or into the working folder, which every host has."""
    parent = str(output).rstrip("/") if is_url(output) else existing_parent(Path(output or ".").expanduser())
    return f"{parent}/.doctor.{uuid.uuid4().hex}.partial"


def remove_shared_folder(folder: str | None) -> None:
    if folder and is_url(folder):
        with suppress(PretrainError):  # a store that does not answer is a failed check already
            remote = RemoteFolder(folder)
            remote.remove(remote.names())
    elif folder:
        shutil.rmtree(folder, ignore_errors=True)
