"""A model that was passed in from Python. Runs work on copies, so no failure can leave the caller's model broken."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from pretrain.errors import UserError, brief
from pretrain.models.adapting import share_input_embeddings
from pretrain.models.subclasses import CUSTOM_CLASS, stock_class, structure

HAS_NULL_LABEL = "has_null_label"
"""In the config of a model with a span head, it says whether that was trained with unanswerable questions."""
LABEL_FIELDS = ("id2label", "label2id", "problem_type", HAS_NULL_LABEL)
"""The fields of its config that a run may change."""
# They say how the model was loaded, and not what it is.
_OF_THE_SOURCE = ("_name_or_path", "dtype", "auto_map", "transformers_version", CUSTOM_CLASS)


class GivenModel:
    def __init__(self, model: Any, trains: bool = True) -> None:
        _refuse_unusable(model)
        self.trains = trains
        """False if it is only to be scored."""
        self.model: transformers.PreTrainedModel = model
        self.name, self.stock_class = type(model).__name__, stock_class(model)
        self.fields = {key: value for key, value in model.config.to_dict().items() if key not in _OF_THE_SOURCE}
        self.fields["architectures"] = [self.stock_class.__name__]
        is_subclass = type(self.model) is not self.stock_class
        self.is_custom = is_subclass or structure(self.model) != structure(self._stock_twin())
        """Whether it is a subclass, or has other modules than its config describes."""
        self.fields |= {CUSTOM_CLASS: self.name} if self.is_custom else {}

    def copy(self, config: transformers.PreTrainedConfig, device: str = "cpu") -> transformers.PreTrainedModel:
        """In fp32, as if it had just been loaded, and with the labels of `config`."""
        made: dict[int, Any] = {}
        for tensor in itertools.chain(self.model.parameters(), self.model.buffers()):
            made[id(tensor)] = _copied(tensor, device)
        try:
            model = copy.deepcopy(self.model, made)
        except (TypeError, RuntimeError, copy.Error) as error:
            problem = f"model: training works on a copy of the {self.name}, which cannot be made: {brief(error)}"
            raise UserError(problem, "Remove the attribute that copy.deepcopy fails on.") from error
        for module in model.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.gradient_checkpointing = False  # the experiment turns it on again, in a form that ZeRO takes
        if model.config._attn_implementation != "eager":
            model.config._attn_implementation = "sdpa" if model._supports_sdpa else "eager"  # these run on a CPU
        model.config.update({key: copy.deepcopy(getattr(config, key)) for key in LABEL_FIELDS if hasattr(config, key)})
        model.config.dtype = torch.float32
        for field in ("auto_map", CUSTOM_CLASS):
            vars(model.config).pop(field, None)
        model.config.update({CUSTOM_CLASS: self.name} if self.is_custom else {})
        return model

    def take(self, weights: Mapping[str, torch.Tensor], fields: Mapping[str, Any]) -> None:
        """Give the caller's model these values and labels. Its tensors stay the same objects, in their own dtype."""
        first_names: dict[torch.Tensor, str] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name in weights:
                first_names.setdefault(tensor, name)
        missing = [name for name, parameter in self.model.named_parameters() if parameter not in first_names]
        if missing := missing or [name for tensor, name in first_names.items() if weights[name].shape != tensor.shape]:
            problem = f"model: the run has no weights that fit {missing[0]}, so the {self.name} is left as it was."
            raise UserError(problem, "Pass the model that the run was trained with, or choose another output.")
        with torch.inference_mode():  # in one call, which Ctrl-C cannot leave half done
            torch._foreach_copy_(list(first_names), [weights[name].to(t.dtype) for t, name in first_names.items()])
        if labels := {int(number): label for number, label in (fields.get("id2label") or {}).items()}:
            ids = {label: number for number, label in labels.items()}
            self.model.config.update({"id2label": labels, "label2id": ids, "problem_type": fields.get("problem_type")})
        if HAS_NULL_LABEL in fields:
            self.model.config.update({HAS_NULL_LABEL: fields[HAS_NULL_LABEL]})

    def _stock_twin(self) -> transformers.PreTrainedModel:
        config = type(self.model.config).from_dict(copy.deepcopy(self.fields))
        with torch.device("meta"):
            twin = self.stock_class._from_config(config)  # type: ignore[attr-defined]
        share_input_embeddings(twin)
        return twin


def _copied(tensor: torch.Tensor, device: str) -> torch.Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    values = tensor.detach().to(device, dtype, copy=True).contiguous()
    if not isinstance(tensor, torch.nn.Parameter):
        return values
    parameter = torch.nn.Parameter(values, tensor.requires_grad)
    for hook in (tensor._backward_hooks or {}).values() if tensor.requires_grad else ():  # a deep copy loses them
        parameter.register_hook(hook)
    return parameter


def _refuse_unusable(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise UserError(
            f"model is a {name}, not a model of transformers.",
            "Pass the model itself, without a wrapper of torch.compile, DDP or PEFT. Names go in model.name.",
        )
    family = model.config.model_type
    if family not in CONFIG_MAPPING_NAMES:
        raise UserError(
            f"model: the {name} has the model_type {family!r}, which is no family of transformers.",
            "Keep the model_type of the stock config. A config may have fields of your own.",
        )
    for key, parameter in model.named_parameters():
        if parameter.is_meta or not parameter.is_floating_point() or type(parameter) is not torch.nn.Parameter:
            raise UserError(
                f"model: {key} is offloaded, sharded or quantized.",
                "Load the model whole, without device_map or quantization_config.",
            )
