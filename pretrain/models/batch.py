"""A micro-batch: one flat row of tokens from S sequences, without padding."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

Array = TypeVar("Array", np.ndarray, torch.Tensor)


class Targets(NamedTuple, Generic[Array]):
    """The labels of one loss term, and the position at which each is predicted. A label may be a float or an array."""

    positions: Array
    labels: Array


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray
    targets: Mapping[str, Targets[np.ndarray]] = field(default_factory=dict)
    second_segment: int | None = None
    """The position at which segment 1 starts."""
    decoder_ids: np.ndarray | None = None
    """If given, the targets' positions index these ids."""
    sequence_lengths: tuple[int, ...] | None = None
    """If given, the ids are several sequences that do not attend to each other, such as a query and its documents."""

    @property
    def length(self) -> int:
        return len(self.input_ids) + (0 if self.decoder_ids is None else len(self.decoder_ids))


@dataclass(frozen=True)
class Boundaries:
    lengths: tuple[int, ...]
    """On the host, so that reading them needs no synchronization with the device."""
    offsets: torch.Tensor
    """[S + 1], int32."""
    prefixes: tuple[int, ...] | None = None
    """If given, each sequence's prefix length: attention is bidirectional in the prefix, and causal after it."""

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """Neighbours of equal length, as (count, length): each run is a plain batch without padding."""
        return [(len(list(run)), length) for length, run in itertools.groupby(self.lengths)]

    def tiles(self, size: int) -> torch.Tensor:
        """[tiles, 3], int32: for every `size` tokens of a sequence, its start and length, and the tile's position."""
        if size not in self._tiles:
            lengths = np.array(self.lengths)
            counts = -(-lengths // size)
            starts, own_lengths, firsts = np.repeat(
                [lengths.cumsum() - lengths, lengths, counts.cumsum() - counts], counts, 1
            )
            table = np.stack([starts, own_lengths, (np.arange(len(firsts)) - firsts) * size], 1)
            self._tiles[size] = _moved(torch.from_numpy(table.astype(np.int32)), self.offsets.device)
        return self._tiles[size]

    @cached_property
    def _tiles(self) -> dict[int, torch.Tensor]:
        return {}

    def reach(self, sliding_window: int | None) -> int | None:
        """How far a token attends to either side, if that limits any. transformers counts the token in its window."""
        return sliding_window - 1 if sliding_window and sliding_window < self.longest else None


@dataclass(frozen=True)
class PackedBatch:
    input_ids: torch.Tensor
    segment_ids: torch.Tensor
    position_ids: torch.Tensor
    boundaries: Boundaries
    targets: Mapping[str, Targets[torch.Tensor]]
    first_segments: tuple[int, ...]
    """The length of each sequence's first segment."""
    decoder: "PackedBatch | None" = None

    @classmethod
    def of(cls, examples: Sequence[Example], terms: Sequence[str]) -> "PackedBatch":
        """Each of the `terms` gets targets, if only empty ones."""
        offsets = np.cumsum([0, *(len(example.input_ids) for example in examples)])
        sequences = [(n, e.second_segment) for e in examples for n in e.sequence_lengths or [len(e.input_ids)]]
        lengths, first = [n for n, _ in sequences], [n if second is None else second for n, second in sequences]
        decoded = [Example(e.decoder_ids, e.targets) for e in examples if e.decoder_ids is not None]
        decoder = cls.of(decoded, terms) if decoded else None
        targets = {}
        for term in {} if decoder else dict.fromkeys([*terms, *examples[0].targets]):
            found = [(e.targets[term], start) for e, start in zip(examples, offsets, strict=False) if term in e.targets]
            targets[term] = Targets(
                concatenate([np.asarray(target.positions) + start for target, start in found]).numpy(),
                concatenate([target.labels for target, _ in found]).numpy(),
            )
        batch = cls.of_row(concatenate([example.input_ids for example in examples]).numpy(), lengths, first, targets)
        return replace(batch, targets=decoder.targets, decoder=replace(decoder, targets={})) if decoder else batch

    @classmethod
    def of_row(
        cls, ids: np.ndarray, lengths: list[int], first_segments: list[int], targets: Mapping[str, Targets[np.ndarray]]
    ) -> "PackedBatch":
        """Of sequences that are already one after another. The targets' positions count from the start of the row."""
        offsets = np.cumsum([0, *lengths])
        positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        return cls(
            input_ids=_tensor(ids),
            segment_ids=_tensor(positions >= np.repeat(first_segments, lengths)),
            position_ids=_tensor(positions),
            boundaries=Boundaries(tuple(lengths), torch.from_numpy(offsets.astype(np.int32))),
            targets={term: Targets(_tensor(t.positions), _tensor(t.labels)) for term, t in targets.items()},
            first_segments=tuple(first_segments),
        )

    def with_causal_second_segments(self) -> "PackedBatch":
        return replace(self, boundaries=replace(self.boundaries, prefixes=self.first_segments))

    def to(self, device: torch.device) -> "PackedBatch":
        move = partial(_moved, device=device)
        return replace(
            self,
            input_ids=move(self.input_ids),
            segment_ids=move(self.segment_ids),
            position_ids=move(self.position_ids),
            boundaries=replace(self.boundaries, offsets=move(self.boundaries.offsets)),
            targets={term: Targets(move(t.positions), move(t.labels)) for term, t in self.targets.items()},
            decoder=self.decoder and self.decoder.to(device),
        )


def concatenate(arrays: Sequence[np.ndarray]) -> torch.Tensor:
    """Floats keep their dtype. Integers and booleans become int64, which PyTorch needs for indices and classes."""
    # An empty list is float64 to NumPy, so that shape and dtype say nothing about the labels.
    typed = [array for array in map(np.asarray, arrays) if array.shape != (0,) or array.dtype != np.float64]
    return _tensor(np.concatenate([array for array in typed if len(array)] or typed[:1] or [np.empty(0, np.int64)]))


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array if array.dtype.kind == "f" else array.astype(np.int64, copy=False))
