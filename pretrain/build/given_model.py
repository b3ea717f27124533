"""Checking a model from Python against the experiment and the checkpoint, and making the copy that a run works on."""

import inspect
import logging
from typing import Any

import torch
import transformers

from pretrain.build.starting_point import StartingPoint
from pretrain.checkpoints.format import Checkpoint
from pretrain.config.experiment import Experiment
from pretrain.distributed import Ranks
from pretrain.engine.state import WEIGHT
from pretrain.errors import UserError, brief
from pretrain.models.building import ModelSource, build_model
from pretrain.models.exporting import EXTRA
from pretrain.models.given import LABEL_FIELDS, GivenModel
from pretrain.models.learning_rate import FOR_TRAINED_WEIGHTS
from pretrain.models.subclasses import CUSTOM_CLASS
from pretrain.storage.cache import digest
from pretrain.storage.text import read_json

_BY_NAME = "Or save it with save_pretrained, and name that folder in model.name."

log = logging.getLogger(__name__)


def check_class(given: GivenModel, wanted: type, objective: str) -> None:
    if not isinstance(given.model, wanted):
        raise UserError(
            f"model is a {given.name}, but the objective {objective} trains a {wanted.__name__}.",
            f"Pass one of those or of a subclass, or set another objective.name. {_BY_NAME}",
        )


def refuse_changing_settings(experiment: Experiment) -> None:
    """The caller's model could not take the weights of a model with other shapes."""
    settings = {
        "tokenizer.add_words": experiment.tokenizer.add_words,
        "tokenizer.learn_words": experiment.tokenizer.learn_words,
        "tokenizer.replace": experiment.tokenizer.replace,
        "model.layers": experiment.model.layers,
        "compress.width": experiment.compress.width,
        "model.deep_init": experiment.model.deep_init,
    }
    if key := next(filter(settings.get, settings), None):
        raise UserError(f"{key} would change the model that was passed in.", f"Leave it out. {_BY_NAME}")


def warn_of_low_learning_rate(given: GivenModel, experiment: Experiment) -> None:
    """A model that is built from a loaded config has that config's `name_or_path`, and so passes for a trained one."""
    norms = [module.weight for module in given.model.modules() if isinstance(module, torch.nn.LayerNorm)]
    is_untrained = norms and all(weight is not None and weight.eq(1).all() for weight in norms)
    if given.trains and is_untrained and experiment.optimizer.lr == FOR_TRAINED_WEIGHTS:
        log.warning("The model has random weights, but optimizer.lr is the default for trained ones. Set a higher one")


def check_config(source: ModelSource, config: transformers.PreTrainedConfig) -> None:
    """`config` is what the overrides and the objective have made of the model's own. Its modules are built already."""
    own, wanted = source.config({}, None).to_dict(), config.to_dict()
    for key in (key for key in wanted if key not in LABEL_FIELDS and own.get(key) != wanted[key]):
        raise UserError(
            f"The experiment needs a model whose {key} is {wanted[key]}, but the one passed in has {own.get(key)}.",
            f"Build the model with that config, or take the key out of model.overrides. {_BY_NAME}",
        )


def check_stored_class(source: ModelSource, start: StartingPoint, given: GivenModel | None) -> None:
    """A new run may start from the stock part of a custom model."""
    if start.restore not in (None, "weights"):
        refuse_other_class(source, start, given, "train")
    elif stored := _other_class(source, start, given):
        log.warning("%s holds a custom %s. Only its stock modules are used", start.folder or source.name, stored)


def refuse_other_class(source: ModelSource, start: StartingPoint, given: GivenModel | None, function: str) -> None:
    """The stock class would take most of a custom model's weights, and compute something else with them."""
    if stored := _other_class(source, start, given):
        raise UserError(
            f"{start.folder or source.name} holds a custom {stored}, which was passed in from Python.",
            f"Pass such a model to pretrain.{function}.",
        )


def _other_class(source: ModelSource, start: StartingPoint, given: GivenModel | None) -> str | None:
    stored = (read_json(start.folder / "config.json") if start.folder else source.fields).get(CUSTOM_CLASS)
    return None if given and given.fields.get(CUSTOM_CLASS) == stored else stored


def working_copy(
    given: GivenModel, config: transformers.PreTrainedConfig, start: StartingPoint, seed: int
) -> transformers.PreTrainedModel:
    if given.stock_class.__name__.endswith("Classification") and given.model.config.num_labels != config.num_labels:
        raise UserError(
            f"model: the {given.name} has {given.model.config.num_labels} labels, but the data needs "
            f"{config.num_labels}.",
            f"Build it with num_labels={config.num_labels}.",
        )
    if start.checkpoint and start.restore != "weights":
        _check_parameters(given, start.checkpoint)
    model = given.copy(config)
    if not given.trains:
        model.requires_grad_()  # DeepSpeed takes no model without trainable parameters
    elif not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"model: all parameters of the {given.name} are frozen.", "Unfreeze those to train.")
    elif given.is_custom or any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        _try_out(model, given)
    torch.manual_seed(seed)  # for an objective's own modules
    return model


def has_named_labels(given: GivenModel) -> bool:
    """If not, its head is as the caller initialized it, and has no order of classes to keep."""
    return any(name != f"LABEL_{number}" for number, name in given.model.config.id2label.items())


@torch.no_grad()
def take_first_ranks_weights(model: torch.nn.Module, ranks: Ranks) -> None:
    """Each rank has built its own model, perhaps without a seed."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    shapes = digest([(name, tensor.shape, tensor.requires_grad) for name, tensor in tensors.items()])
    ranks.require_same({"the model's parameters": shapes}, "Build the same model on every rank.")
    for tensor in tensors.values() if ranks.size > 1 else ():
        tensor.copy_(ranks.broadcast(tensor.detach()))


def _check_parameters(given: GivenModel, checkpoint: Checkpoint) -> None:
    own = dict(given.model.named_parameters())
    stored = {key.removeprefix(f"{WEIGHT}/") for key in checkpoint.shapes if key.startswith(f"{WEIGHT}/")}
    stored = {name for name in stored if name in own or not name.startswith(f"{EXTRA}.")}
    if differing := sorted(stored ^ {name for name, parameter in own.items() if parameter.requires_grad}):
        was, now = ("was", "frozen or absent") if differing[0] in stored else ("was not", "trainable")
        raise UserError(
            f"model: {differing[0]} {was} trained in {checkpoint.name}, but is {now} in this {given.name}.",
            "Pass a model that is built and frozen as the run's was, or choose another output.",
        )


def _try_out(model: Any, given: GivenModel) -> None:
    """One training pass shows what a custom model does that a run would lose."""
    ids = torch.arange(8).view(2, 4) % model.config.vocab_size
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs |= {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        output = model.train()(**inputs)
        logits = [output[name].sum() for name in output.keys() if name.endswith("logits")]  # noqa: SIM118
        total = torch.stack(logits).sum()
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise UserError(
            f"model: the {given.name} gives no logits for input_ids and attention_mask: {brief(error)}",
            "Its forward must work without labels, and return a ModelOutput as the stock class does.",
        ) from error
    for name, buffer in model.named_buffers():
        if name not in before or not torch.equal(before[name].nan_to_num(), buffer.nan_to_num()):
            raise UserError(
                f"model: the forward pass changes the buffer {name}, which would then depend on the micro-batches.",
                "Use modules without running statistics, such as LayerNorm in place of BatchNorm.",
            )
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not total.requires_grad:
        raise UserError(f"model: no trainable parameter of the {given.name} affects its logits.", "Unfreeze some.")
    with torch.device("meta"):
        stock = dict(build_model(given.stock_class, model.config, seed=0).named_parameters())
    if originals := _reached(total, given.model):
        raise UserError(
            f"model: training works on a copy, but a hook or a patched forward still uses the original {originals[0]}.",
            "Write a module of your own for it, or let the hook reach all weights through its `module` argument.",
        )
    learning = {*stock, *_reached(total, model)}
    if idle := [name for name in trainable if name not in learning]:
        log.warning("The loss is the objective's, from the logits, so these weights learn nothing: %s", ", ".join(idle))
    has_own_forward = type(model).forward is not given.stock_class.forward  # type: ignore[attr-defined]
    if has_own_forward and ("labels" in inspect.signature(model.forward).parameters or "loss" in output):
        log.warning("The loss is the objective's, from the logits. One that the %s computes is not used", given.name)


def _reached(total: torch.Tensor, model: torch.nn.Module) -> list[str]:
    """The model's trainable parameters on which `total` depends."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(total, list(trainable.values()), allow_unused=True, retain_graph=True)
    return [name for name, gradient in zip(trainable, gradients, strict=True) if gradient is not None]
