"""A checkpoint's folder, and reading it. `docs/checkpoints.md` describes the files."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from pretrain.config.durations import Progress
from pretrain.distributed import Ranks
from pretrain.errors import UserError, refuse_newer
from pretrain.storage.cache import digest, file_digest
from pretrain.storage.visibility import appears, current_status, exists

FORMAT = 1
MANIFEST = "checkpoint.json"
INDEX = "tensors.json"


class DamagedCheckpoint(UserError):
    """Its files are not what was written."""


@dataclass(frozen=True, kw_only=True)
class RunState:
    """All that a run needs to go on, besides tensors."""

    progress: Progress
    identity: dict[str, Any]
    """What the run was trained on and with. It holds the seed, which with the step is the whole random state."""
    updates: int
    """Steps that were not skipped."""
    next_lr: float
    loss_scale: dict[str, float] | None = None
    guard: dict[str, float] = field(default_factory=dict)
    eval_loss: float | None = None
    """At this very step."""
    best_eval_loss: float | None = None
    is_permanent: bool = False

    @property
    def is_compressing(self) -> bool:
        """If so, the weights with stock names are no model by themselves: see `compress.merging.merge_checkpoint`."""
        return bool(self.identity.get("compress", {}).get("compress.width"))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RunState":
        return dataclasses.replace(cls(**stored), progress=Progress(**stored["progress"]))


def manifest_for(state: RunState, files: dict[str, dict[str, Any]]) -> dict[str, Any]:
    content = {"format": FORMAT, "state": state.to_json(), "files": files}
    return content | {"checksum": digest(content)}


def describe_file(path: Path) -> dict[str, Any]:
    return {"bytes": current_status(path).st_size, "sha256": file_digest(path)}


def read_manifest(content: bytes, name: str) -> dict[str, Any]:
    try:
        manifest = json.loads(content)
        is_whole = manifest.pop("checksum") == digest(manifest)
    except (ValueError, KeyError, AttributeError, TypeError):
        is_whole = False
    if not is_whole:
        raise _damaged(name, f"{MANIFEST} is missing or altered")
    refuse_newer(name, manifest["format"], FORMAT)
    return manifest


class Checkpoint:
    def __init__(self, path: Path, name: str | None = None) -> None:
        """`name` is what the user calls it, if `path` is a local copy."""
        self.path, self.name = path, name or str(path)
        manifest = read_manifest(_manifest_bytes(path), self.name)
        self.state = RunState.from_json(manifest["state"])
        self._files: dict[str, dict[str, Any]] = manifest["files"]

    @classmethod
    def open_verified(cls, path: Path, ranks: Ranks, name: str | None = None) -> "Checkpoint":
        """Check every file against its checksum. The ranks that read the same copy share that work."""
        with ranks.together():
            content = _manifest_bytes(path) if ranks.is_main else b""
        expected = ranks.gather(content)[0]
        with ranks.together():
            # What a host has cached must pass neither for the checkpoint nor for damage to it.
            if not appears(path, lambda: _manifest_bytes(path) == expected):
                raise UserError(
                    f"{name or path} is not the checkpoint that {ranks.name([0])} has.",
                    "Use a file system that all hosts share, or a URL.",
                )
            checkpoint = cls(path, name)
            is_copy = checkpoint.name != str(path)
            sharing = [r for r, host in enumerate(ranks.hosts) if host == ranks.hosts[ranks.rank] or not is_copy]
            checkpoint._verify(slice(sharing.index(ranks.rank), None, len(sharing)))
        return checkpoint

    def incomplete_file(self) -> str | None:
        """One that is missing or has the wrong size. Unlike verifying, this reads none of them."""
        for name, expected in self._files.items():
            if not exists(self.path / name) or current_status(self.path / name).st_size != expected["bytes"]:
                return name
        return None

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: tuple(entry["shape"]) for key, entry in self._index.items()}

    def read(self, key: str, start: int, count: int) -> torch.Tensor:
        """`count` values of the flattened tensor, from whichever files hold them."""
        parts = []
        for file, first, length in self._index[key]["parts"]:
            low, high = max(start, first), min(start + count, first + length)
            if low < high:
                with self._still_there(), safe_open(self.path / file, "pt") as tensors:
                    parts.append(tensors.get_slice(key)[low - first : high - first])
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        assert len(values) == count, f"{key} has a gap"
        return values

    def read_whole(self, key: str) -> torch.Tensor:
        return self.read(key, 0, math.prod(self.shapes[key])).view(self.shapes[key])

    @functools.cached_property
    def _index(self) -> dict[str, Any]:
        with self._still_there():
            return json.loads((self.path / INDEX).read_bytes())

    @contextmanager
    def _still_there(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise UserError(
                f"{self.name} was removed while it was being read.",
                "A run removes its old checkpoints: start from a copy, or set checkpoint.keep_every there.",
            ) from None

    def _verify(self, share: slice) -> None:
        for name, expected in sorted(self._files.items())[share]:
            exists(self.path / name)  # corrects a cached miss
            try:
                found = describe_file(self.path / name)
            except FileNotFoundError:
                raise _damaged(self.name, f"{name} is missing") from None
            except OSError as error:
                raise _unreadable(self.path / name, error) from error
            if found["bytes"] != expected["bytes"]:
                raise _damaged(self.name, f"{name} has {found['bytes']:,} bytes instead of {expected['bytes']:,}")
            if found != expected:
                raise _damaged(self.name, f"{name} does not match its checksum")


def _manifest_bytes(folder: Path) -> bytes:
    exists(folder / MANIFEST)  # corrects a cached miss
    try:
        return (folder / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise _unreadable(folder / MANIFEST, error) from error


def _unreadable(file: Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {file}: {error.strerror}.", "Check the disk and the permissions.")


def _damaged(name: str, cause: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"{name} is damaged: {cause}.", "Restore it from a copy, or use another one.")
