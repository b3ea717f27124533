"""The model with its first weights, ready to be handed to the engine."""

import logging
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import load_file
from transformers.utils import GENERATION_CONFIG_NAME

from pretrain.build.given_model import has_named_labels, take_first_ranks_weights, working_copy
from pretrain.build.heritage import carried_weights, find_heritage, with_trained_embedding
from pretrain.build.inputs import Inputs
from pretrain.build.packing import compile_checked, pack, require_same_modules
from pretrain.build.settings import Settings
from pretrain.build.starting_point import StartingPoint
from pretrain.build.vocabulary_change import load_for
from pretrain.build.weight_names import RenamedCheckpoint
from pretrain.compress.compressor import Compressor
from pretrain.config.experiment import Experiment, ModelConfig
from pretrain.conversion.formats.huggingface import local_folder
from pretrain.conversion.heritage import Heritage
from pretrain.distributed import Ranks
from pretrain.engine.memory.host import refuse_oversized
from pretrain.engine.model_transform import ModelTransform
from pretrain.engine.state import WEIGHT
from pretrain.errors import UserError
from pretrain.models.adapting import copy_into, deep_init, untie
from pretrain.models.building import (
    build_model,
    check_length,
    enable_activation_checkpointing,
    reserved_rows,
)
from pretrain.models.embedding import Embedding
from pretrain.models.exporting import EXTRA, UNTRAINED_FILE, untrained_tensors
from pretrain.models.layers import keep_layers, whole_config
from pretrain.models.packed import PackedModel
from pretrain.models.subclasses import is_bare
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.objectives.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainableModel:
    with_loss: ModelWithLoss
    transform: ModelTransform
    untrained: dict[str, torch.Tensor]
    """Buffers, frozen parameters and the starting model's pooler, which no optimizer holds."""
    heritage: Heritage
    embedding: Embedding | None
    """As the export will have it, if the run trains or scores embeddings."""

    @property
    def packed(self) -> PackedModel:
        return self.with_loss.model


def prepare_model(
    settings: Settings, start: StartingPoint, inputs: Inputs, transform: ModelTransform, ranks: Ranks
) -> TrainableModel:
    experiment, engine, config = settings.experiment, settings.engine, settings.experiment.model
    with ranks.together():
        if experiment.tokenizer.changes_vocabulary and start.state and start.restore != "resume":
            problem = "The vocabulary of a checkpoint cannot be changed."
            raise UserError(problem, "Start from the run's model/, in model.name.")
        with torch.device("meta"):
            refuse_oversized(build_model(inputs.model_class, inputs.config, experiment.seed))
        stock = create_model(config, start, inputs, experiment.seed)
        check_length(stock, inputs.objective.max_length)  # now with the real padding id
    if inputs.given:
        take_first_ranks_weights(stock, ranks)
    with ranks.together():
        untrained = untrained_tensors(stock)
        if not experiment.compress.width:  # else they would be too wide
            untrained |= carried_weights(start, inputs, stock)
        heritage = find_heritage(start, inputs, stock, inputs.objective.max_length)
        heritage, embedding = with_trained_embedding(heritage, inputs)
        transform.wrap(stock)
        packed = pack(stock, inputs.objective, config.attention, ranks.device, engine.dtype, config.optimized)
        if engine.activation_checkpointing:
            enable_activation_checkpointing(stock)
        if config.compile:
            compile_checked(packed, inputs.objective.vocabulary, engine)
    if engine.stage == 3:
        require_same_modules(packed, ranks)
    return TrainableModel(ModelWithLoss(packed, inputs.objective), transform, untrained, heritage, embedding)


def choose_transform(experiment: Experiment, start: StartingPoint, inputs: Inputs, ranks: Ranks) -> ModelTransform:
    if not experiment.compress.width or start.has_only_compressed_model:
        return ModelTransform()
    with ranks.together():
        compressor = Compressor(experiment.compress, inputs.config, experiment.optimizer.lr or 0.0, ranks)
        if experiment.steps:
            compressor.plan(experiment.steps)  # any other length is known in steps once the data has been read
    if not inputs.source.is_trained and not start.state:
        log.warning("compress.width is set, but %s has random weights: nothing is inherited", start.model_name)
    return compressor


def create_model(config: ModelConfig, start: StartingPoint, inputs: Inputs, seed: int) -> transformers.PreTrainedModel:
    """The stock model and the objective's own modules, with the starting point's weights or random ones."""
    source = inputs.source
    is_loaded = source.is_trained and not start.state and torch.get_default_device().type != "meta"
    if inputs.given:
        model = working_copy(inputs.given, inputs.config, start, seed)
    elif is_loaded and config.layers:
        whole = whole_config(inputs.config, source.config({}, None))
        model = load_for(inputs.chosen_tokenizer, source, inputs.model_class, whole, seed)
        model = keep_layers(model, inputs.config, config.layers, seed)
    elif is_loaded:
        model = load_for(inputs.chosen_tokenizer, source, inputs.model_class, inputs.config, seed)
    else:
        model = build_model(inputs.model_class, inputs.config, seed)
        if config.deep_init:
            deep_init(model)
    checkpoint = start.checkpoint and RenamedCheckpoint(start.checkpoint, model)
    given = config.overrides if is_loaded or checkpoint else {**source.fields, **config.overrides}
    if given.get("tie_word_embeddings") is False:
        untie(model, ["lm_head.weight"])  # which T5's config does not do
    if checkpoint:
        untie(model, {key.removeprefix(f"{WEIGHT}/") for key in checkpoint.shapes})
    has_own_ids = is_loaded and inputs.chosen_tokenizer.replaced is None  # which a stored generator needs
    if extra := inputs.objective.head.extra_modules(model, str(local_folder(source.name)) if has_own_ids else None):
        if hasattr(model, EXTRA):
            raise UserError(f"model: the objective needs the attribute {EXTRA} for itself.", "Rename the model's.")
        setattr(model, EXTRA, torch.nn.ModuleDict(extra))
    if checkpoint:
        _take_weights(model, checkpoint, "weights" if start.begins_phase else start.restore)
    has_old_head = is_loaded and (not inputs.given or has_named_labels(inputs.given))
    if isinstance(inputs.objective, Task) and (has_old_head or (checkpoint and start.restore == "weights")):
        inputs.objective.fit_head(model)
    return model


def _take_weights(model: transformers.PreTrainedModel, checkpoint: RenamedCheckpoint, restore: str | None) -> None:
    """Check the shapes. Copy the values too, unless the engine will read just its own shards of them."""
    file, own = checkpoint.path / UNTRAINED_FILE, model.state_dict()
    untrained = checkpoint.renamed(load_file(file)) if file.exists() else {}
    if is_bare(model):  # whose pooler is frozen
        pooler = [name for name in own if name.startswith("pooler.") and f"{WEIGHT}/{name}" in checkpoint.shapes]
        untrained |= {name: checkpoint.read_tensor(f"{WEIGHT}/{name}") for name in pooler}
    taken = {name for name, tensor in untrained.items() if name in own and own[name].shape == tensor.shape}
    for name in taken:
        own[name].copy_(untrained[name])
    if model.can_generate() and (checkpoint.path / GENERATION_CONFIG_NAME).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.path)
    fresh = []
    for name, parameter in (entry for entry in model.named_parameters() if entry[1].requires_grad):
        key = f"{WEIGHT}/{name}"
        shape = checkpoint.shapes.get(key)
        fits = shape == parameter.shape or (restore == "weights" and name in taken)
        if shape and (restore == "weights" or (fits and restore == "optimizer")):
            fits = copy_into(parameter, name, checkpoint.read_tensor(key), reserved_rows(model))
        if not fits and restore == "weights" and (shape is None or "classifier." in name):
            fresh.append(name)
        elif not fits:
            raise UserError(
                f"{name} has shape {list(parameter.shape)}, but {shape and list(shape)} in {checkpoint.name}.",
                "Use the checkpoint's model and objective.",
            )
    if fresh:
        shown = ", ".join(fresh[:8]) + ", and more" * (len(fresh) > 8)
        log.warning("%s lacks these weights, which are newly initialized: %s", checkpoint.name, shown)
