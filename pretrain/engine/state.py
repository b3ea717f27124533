"""The weights and the optimizer's state by parameter name, independent of how ZeRO partitions them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from pretrain.distributed import Ranks
from pretrain.engine.deepspeed_internals import locate, master_partitions, refresh_model, torch_optimizer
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


@dataclass(frozen=True)
class ParameterSpan:
    """`count` values of a flattened parameter, from `start`, stored at `offset` in a partition. It may be empty."""

    name: str
    shape: tuple[int, ...]
    start: int
    offset: int
    count: int

    @property
    def full_size(self) -> int:
        return math.prod(self.shape)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(-1).narrow(0, self.offset, self.count)


@dataclass(frozen=True)
class FlatPartition:
    """A tensor that the optimizer updates: a parameter on stage 0, else this rank's flat shard of a parameter group."""

    tensor: torch.Tensor
    spans: list[ParameterSpan]


def find_partitions(
    optimizer: Any, stage: int, named_shapes: Mapping[torch.Tensor, tuple[str, tuple[int, ...]]], ranks: Ranks
) -> list[FlatPartition]:
    """`named_shapes` has each parameter's name and shape, recorded before ZeRO-3 empties it."""
    if stage == 0:
        return [FlatPartition(p, [ParameterSpan(*named_shapes[p], 0, 0, p.numel())]) for p in named_shapes]

    def span(parameter: torch.Tensor) -> ParameterSpan:
        name, shape = named_shapes[parameter]
        return ParameterSpan(name, shape, *locate(optimizer, stage, parameter, math.prod(shape), ranks.rank))

    return [FlatPartition(flat, list(map(span, group))) for flat, group in master_partitions(optimizer, stage)]


class ShardedState:
    def __init__(self, partitions: list[FlatPartition], engine: Any, stage: int, ranks: Ranks) -> None:
        self._partitions, self._stage, self._ranks = partitions, stage, ranks
        self._zero_optimizer, self._optimizer = engine.optimizer, torch_optimizer(engine)

    def slices(self) -> Iterator[Slice]:
        """This rank's shard, as views. Across the ranks, each value appears once."""
        for partition in self._partitions:
            state = self._optimizer.state.get(partition.tensor, {})
            tensors = {kind: value for kind, value in state.items() if torch.is_tensor(value) and value.dim()}
            for kind, tensor in ({WEIGHT: partition.tensor} | tensors).items():
                yield from (part for part in self._slices_of(partition, kind, tensor.detach()) if len(part.values))

    @torch.no_grad()
    def check_layout(self, source: TensorSource, dtype: torch.dtype) -> None:
        """A wrong map of the slices would train well, and scramble every checkpoint and the exported model."""
        with self._ranks.together():
            for partition in self._partitions if self._stage else ():
                for span in partition.spans:
                    sample = slice(None, None, 1 + span.count // _VALUES_TO_CHECK)
                    expected = source.read(f"{WEIGHT}/{span.name}", span.start, span.count)[sample].to(dtype).float()
                    found = span.of(partition.tensor)[sample].cpu()
                    # Other hosts' CPUs may round the initial weights differently, and rank 0's are broadcast.
                    if not torch.allclose(found, expected, rtol=0.02, atol=1e-5, equal_nan=True):
                        raise UserError(
                            f"DeepSpeed's slice of {span.name} does not hold this rank's weights.",
                            "Give every host the same model, and remove unusual keys from zero_optimization.",
                        )

    @torch.no_grad()
    def load_weights(self, source: TensorSource) -> None:
        for partition in self._partitions:
            self._fill(partition, partition.tensor, WEIGHT, source)
        refresh_model(self._zero_optimizer, self._stage)

    @torch.no_grad()
    def load_optimizer(self, source: TensorSource, updates: int) -> None:
        self._optimizer.state.clear()
        kinds = {key.partition("/")[0] for key in source.shapes} - {WEIGHT}
        for partition in self._partitions:
            state = {}
            for kind in sorted(kinds):
                if shape := source.shapes.get(f"{kind}/{partition.spans[0].name}"):
                    state[kind] = partition.tensor.new_zeros(partition.tensor.shape if self._stage else shape)
                    self._fill(partition, state[kind], kind, source)
            if state:
                device = partition.tensor.device if self._optimizer.defaults.get("fused") else "cpu"
                self._optimizer.state[partition.tensor] = state | {"step": torch.tensor(float(updates), device=device)}

    def gather_weights(self) -> dict[str, torch.Tensor]:
        """The full fp32 weights on the main rank, and nothing on the others."""
        return self.gather(WEIGHT, lambda _: True)

    @torch.no_grad()
    def gather(self, kind: str, is_wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
        """The wanted parameters' weights, or one kind of their optimizer state, on the main rank. Absent state is 0."""
        found = {}
        for partition in self._partitions:
            tensor = partition.tensor if kind == WEIGHT else self._optimizer.state.get(partition.tensor, {}).get(kind)
            for span in (span for span in partition.spans if is_wanted(span.name)):
                full = partition.tensor.new_zeros(span.full_size)
                if tensor is not None:
                    full[span.start : span.start + span.count] = span.of(tensor)
                full = self._ranks.sum_on_device(full) if self._stage else full
                if self._ranks.is_main:
                    found[span.name] = full.view(span.shape).cpu()
        return found

    def _slices_of(self, partition: FlatPartition, kind: str, tensor: torch.Tensor) -> Iterator[Slice]:
        if self._stage:
            yield from (Slice(f"{kind}/{p.name}", p.shape, p.start, p.of(tensor)) for p in partition.spans)
            return
        # Every rank has all of it, so each takes a part of the writing.
        size = math.ceil(tensor.numel() / self._ranks.size)
        start, name = self._ranks.rank * size, partition.spans[0].name
        yield Slice(f"{kind}/{name}", tuple(tensor.shape), start, tensor.view(-1)[start : start + size])

    def _fill(self, partition: FlatPartition, tensor: torch.Tensor, kind: str, source: TensorSource) -> None:
        for span in partition.spans:
            target = span.of(tensor) if self._stage else tensor.view(-1)
            if len(target):
                target.copy_(source.read(f"{kind}/{span.name}", span.start, len(target)))
