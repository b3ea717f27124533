"""Nothing reads the last layer's output but the heads. So its queries and feed-forward run on their rows only."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

# The stack of layers, and in a layer the stretches from one module to another that treat each token on its own.
_STRETCHES = {
    "encoder.layer": [("attention.self.query", "attention.self.query"), ("attention.output", "output")],
    "layers": [("attn.Wo", "attn.Wo"), ("mlp_norm", "mlp")],
    "transformer.layer": [("attention.out_lin", "attention.out_lin"), ("ffn", "ffn")],
}
# With more rows than this share, picking them costs more than it saves.
_WORTHWHILE_SHARE = 0.8


@dataclass(frozen=True)
class WantedRows:
    sources: torch.Tensor
    destinations: torch.Tensor
    """As `sources`, but a row that is wanted again goes to a spare row, so that its gradient counts once."""
    total: int

    @classmethod
    def of(cls, starts: torch.Tensor, positions: torch.Tensor | None, total: int) -> "WantedRows | None":
        sources = starts.long() if positions is None else torch.cat([starts, positions])
        if len(sources) > _WORTHWHILE_SHARE * total:
            return None
        # torch.unique would wait for the device.
        order = torch.arange(len(sources), device=sources.device)
        owners = order.new_zeros(total).scatter_reduce(0, sources, order, "amax")
        return cls(sources, torch.where(owners[sources] == order, sources, total), total)

    def pick(self, row: torch.Tensor) -> torch.Tensor:
        return row[0].index_select(0, self.sources)[None]

    def spread(self, picked: torch.Tensor) -> torch.Tensor:
        row = picked.new_zeros(self.total + 1, picked.shape[-1]).index_copy_(0, self.destinations, picked[0])
        return row[None, :-1]


class _Hooks:
    """The rows come as attention's argument, so that a layer which is run again for its gradients gets them too."""

    rows: WantedRows | None = None

    def note(self, _attention: torch.nn.Module, _inputs: Any, arguments: dict[str, Any]) -> None:
        self.rows = arguments.get("packed_rows")

    def pick(self, _module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(map(self.rows.pick, inputs)) if self.rows else inputs

    def spread(self, _module: torch.nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return self.rows.spread(output) if self.rows else output


def thin_last_layer(model: transformers.PreTrainedModel) -> bool:
    """Let the last layer take `packed_rows`, if its parts have known names. Whether that is right is for a probe."""
    hooks = _Hooks()
    if not (found := _find(model)):
        return False
    layer, stretches = found
    # Not on the layer itself, whose hooks are left out when it is run again.
    layer.get_submodule(stretches[0][0].partition(".")[0]).register_forward_pre_hook(hooks.note, with_kwargs=True)
    for first, last in stretches:
        layer.get_submodule(first).register_forward_pre_hook(hooks.pick)
        layer.get_submodule(last).register_forward_hook(hooks.spread)
    return True


def thinned_modules(model: transformers.PreTrainedModel, share: float) -> list[torch.nn.Module]:
    """Those that see only the wanted rows, when these are such a share of all."""
    if share > _WORTHWHILE_SHARE or not (found := _find(model)):
        return []
    layer, stretches = found
    names = [name for name, _ in layer.named_modules()]
    inside = [names[names.index(first) : names.index(last) + 1] for first, last in stretches]
    return list({module: None for part in inside for name in part for module in layer.get_submodule(name).modules()})


def _find(model: transformers.PreTrainedModel) -> tuple[torch.nn.Module, list[tuple[str, str]]] | None:
    modules = dict(model.base_model.named_modules())
    for stack, stretches in _STRETCHES.items():
        if isinstance(layers := modules.get(stack), torch.nn.ModuleList) and layers:
            parts = dict(layers[-1].named_modules())
            if all(name in parts for stretch in stretches for name in stretch):
                return layers[-1], stretches
    return None
