"""The weights and the optimizer's state by parameter name, free of how ranks divide them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from pretrain.distributed import Ranks
from pretrain.engine.partitions import FlatPartition, refresh_model
from pretrain.errors import UserError

WEIGHT = "weight"
_VALUES_TO_CHECK = 4096


@dataclass(frozen=True)
class Slice:
    """Part of a flattened tensor. `key` is `weight/NAME`, or a kind of optimizer state and `/NAME`."""

    key: str
    shape: tuple[int, ...]
    start: int
    values: torch.Tensor


class TensorSource(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, key: str, start: int, count: int) -> torch.Tensor: ...


class InMemory:
    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._tensors = {f"{WEIGHT}/{name}": tensor for name, tensor in weights.items()}
        self.shapes = {key: tuple(tensor.shape) for key, tensor in self._tensors.items()}

    def read(self, key: str, start: int, count: int) -> torch.Tensor:
        return self._tensors[key].flatten()[start : start + count]


class ShardedState:
    def __init__(self, slabs: list[FlatPartition], engine: Any, stage: int, ranks: Ranks) -> None:
        self._slabs, self._stage, self._ranks = slabs, stage, ranks
        self._wrapper, self._optimizer = engine.optimizer, engine.basic_optimizer

    def slices(self) -> Iterator[Slice]:
        """This rank's share, as views. Over all ranks, each value comes once."""
        for slab in self._slabs:
            state = self._optimizer.state.get(slab.tensor, {})
            tensors = {kind: value for kind, value in state.items() if torch.is_tensor(value) and value.dim()}
            for kind, tensor in ({WEIGHT: slab.tensor} | tensors).items():
                for part in self._slices_of(slab, kind, tensor.detach()):
                    if len(part.values):
                        yield part

    @torch.no_grad()
    def check_layout(self, source: TensorSource, dtype: torch.dtype) -> None:
        """A wrong map of the slices would train well, and scramble every checkpoint and the exported model."""
        with self._ranks.together():
            for slab in self._slabs if self._stage else ():
                for piece in slab.pieces:
                    some = slice(None, None, 1 + piece.count // _VALUES_TO_CHECK)
                    expected = source.read(f"{WEIGHT}/{piece.name}", piece.start, piece.count)[some].to(dtype).float()
                    found = piece.of(slab.tensor)[some].cpu()
                    # Other hosts' CPUs may round the first weights differently, and rank 0's are broadcast.
                    if not torch.allclose(found, expected, rtol=0.02, atol=1e-5, equal_nan=True):
                        raise UserError(
                            f"DeepSpeed's slice of {piece.name} does not hold this rank's weights.",
                            "Give every host the same model, and remove unusual keys from zero_optimization.",
                        )

    @torch.no_grad()
    def load_weights(self, source: TensorSource) -> None:
        for slab in self._slabs:
            self._fill(slab, slab.tensor, WEIGHT, source)
        refresh_model(self._wrapper, self._stage)

    @torch.no_grad()
    def load_optimizer(self, source: TensorSource, updates: int) -> None:
        self._optimizer.state.clear()
        kinds = {key.partition("/")[0] for key in source.shapes} - {WEIGHT}
        for slab in self._slabs:
            state = {}
            for kind in sorted(kinds):
                if shape := source.shapes.get(f"{kind}/{slab.pieces[0].name}"):
                    state[kind] = slab.tensor.new_zeros(slab.tensor.shape if self._stage else shape)
                    self._fill(slab, state[kind], kind, source)
            if state:
                device = slab.tensor.device if self._optimizer.defaults.get("fused") else "cpu"
                self._optimizer.state[slab.tensor] = state | {"step": torch.tensor(float(updates), device=device)}

    def gather_weights(self) -> dict[str, torch.Tensor]:
        """The whole fp32 weights on the main rank, and nothing on the others."""
        return self.gather(WEIGHT, lambda _: True)

    @torch.no_grad()
    def gather(self, kind: str, is_wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
        """Likewise, for some parameters, their weights or a kind of optimizer state: zeros, where there is none."""
        found = {}
        for slab in self._slabs:
            tensor = slab.tensor if kind == WEIGHT else self._optimizer.state.get(slab.tensor, {}).get(kind)
            for piece in (piece for piece in slab.pieces if is_wanted(piece.name)):
                whole = slab.tensor.new_zeros(piece.whole_count)
                if tensor is not None:
                    whole[piece.start : piece.start + piece.count] = piece.of(tensor)
                whole = self._ranks.sum_on_device(whole) if self._stage else whole
                if self._ranks.is_main:
                    found[piece.name] = whole.view(piece.shape).cpu()
        return found

    def _slices_of(self, slab: FlatPartition, kind: str, tensor: torch.Tensor) -> Iterator[Slice]:
        if self._stage:
            yield from (Slice(f"{kind}/{p.name}", p.shape, p.start, p.of(tensor)) for p in slab.pieces)
            return
        # Every rank has all of it, so each takes a part of the writing.
        size = math.ceil(tensor.numel() / self._ranks.size)
        start = self._ranks.rank * size
        yield Slice(f"{kind}/{slab.pieces[0].name}", tuple(tensor.shape), start, tensor.view(-1)[start : start + size])

    def _fill(self, slab: FlatPartition, tensor: torch.Tensor, kind: str, source: TensorSource) -> None:
        for piece in slab.pieces:
            target = piece.of(tensor) if self._stage else tensor.view(-1)
            if len(target):
                target.copy_(source.read(f"{kind}/{piece.name}", piece.start, len(target)))
