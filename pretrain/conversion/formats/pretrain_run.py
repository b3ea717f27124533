"""Our own runs and checkpoints, which convert to what the run would export at that step."""

import functools
from collections import UserDict
from pathlib import Path
from typing import Any

import torch
import transformers

from pretrain.checkpoints.finding import explaining_removal
from pretrain.checkpoints.format import MANIFEST, Checkpoint
from pretrain.checkpoints.history import CheckpointHistory
from pretrain.checkpoints.locating import final_state as final_state
from pretrain.checkpoints.locating import find_model
from pretrain.checkpoints.run_marker import RunMarker
from pretrain.checkpoints.state import RunState
from pretrain.compress.layout import Layout
from pretrain.compress.merging import GATE, is_narrow, merge
from pretrain.config.objective_settings import ObjectiveConfig
from pretrain.conversion.formats import huggingface
from pretrain.conversion.model_config import Overrides, make_config
from pretrain.conversion.sidecar_files import add_sidecars
from pretrain.conversion.source import MERGED, OPTIMIZER_STATE, LazyTensor, SourceModel, checksum, from_safetensors
from pretrain.distributed import ALONE
from pretrain.engine.state import WEIGHT
from pretrain.errors import UserError
from pretrain.models.exporting import UNTRAINED_FILE, take_extra
from pretrain.objectives import OBJECTIVES
from pretrain.storage.run_layout import FINETUNING, MODEL

_EMBEDDINGS = "electra.embeddings.word_embeddings.weight"


def is_ours(folder: Path) -> bool:
    """A run, a fine-tuning or a checkpoint, complete or not."""
    has_checkpoint_files = (folder / MANIFEST).is_file() or any(folder.glob("rank-*-*.safetensors"))
    is_run = RunMarker.of(folder) or (folder / FINETUNING).is_file()
    return has_checkpoint_files or bool(is_run or CheckpointHistory(folder).steps())


def belongs_to_run(folder: Path, path: Path) -> bool:
    """Whether the folder is a checkpoint that contains the path, or a run or a fine-tuning whose model/ does."""
    is_run = RunMarker.of(folder) or (folder / FINETUNING).is_file()
    return (folder / MANIFEST).is_file() or (path.is_relative_to(folder / MODEL) and bool(is_run))


def find(path: Path) -> Path | None:
    return path if is_ours(path) else None


def read(folder: Path, _tokenizer: Any = None) -> SourceModel:
    """For a run or a fine-tuning, its final model, or else the run's newest intact checkpoint."""
    if (model := Path(find_model(str(folder)))) != folder and huggingface.find(model):
        return huggingface.read(model)
    with explaining_removal(str(folder)):
        if not (RunMarker.of(folder) or CheckpointHistory(folder).steps()):
            return read_checkpoint(Checkpoint.open_verified(folder, ALONE))
        if checkpoint := CheckpointHistory(folder).newest_intact(ALONE):
            return read_checkpoint(checkpoint)
    raise UserError(f"{folder} is a run without a checkpoint or a model.", "Wait for its first checkpoint.")


def read_checkpoint(checkpoint: Checkpoint) -> SourceModel:
    folder, state = checkpoint.path, checkpoint.state
    source = SourceModel(folder, files=sorted(folder.iterdir()), has_own_config=True, is_exact=True, run=state)
    for key, shape in checkpoint.shapes.items():
        kind, _, name = key.partition("/")
        if kind == WEIGHT:
            source.tensors[name] = LazyTensor(key, shape, functools.partial(checkpoint.read_tensor, key))
        else:
            source.dropped[key] = OPTIMIZER_STATE
    if (folder / UNTRAINED_FILE).is_file():
        source.tensors |= from_safetensors(folder / UNTRAINED_FILE)
    add_sidecars(source, folder)
    # A user's objective is never imported, as its name comes from the file: the tensors decide the class.
    objective = OBJECTIVES.get(state.recorded("objective.name"))
    if objective and (kind := state.identity["optimizer"].get("objective.distillation")):
        objective = objective.variant(ObjectiveConfig(distillation=kind))
    source.fields["architectures"] = objective and [
        objective.head_class.model_class(make_config(source, Overrides())).__name__
    ]
    if checkpoint.state.is_compressing:
        _merge_compactors(source, checkpoint)
    _split_off_extras(source, state)
    source.attachments = huggingface.attachments_in(folder)
    return source


class _ReadOnAccess(UserDict):
    """Holds lazy tensors and returns their values, so that merging has one wide module in memory at a time."""

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.data[name].read()


def _merge_compactors(source: SourceModel, checkpoint: Checkpoint) -> None:
    prefix, recorded = f"{GATE}/", checkpoint.state.recorded
    gates = {k.removeprefix(prefix): checkpoint.read_tensor(k) for k in checkpoint.shapes if k.startswith(prefix)}
    wide = _ReadOnAccess({name: tensor for name, tensor in source.tensors.items() if tensor.name in checkpoint.shapes})
    wide_config = transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False)
    layout = Layout(wide_config, recorded("compress.width"), recorded("compress.strategy")).for_parameters(wide)
    if not is_narrow(layout, gates):
        raise UserError(
            f"{checkpoint.name} is of a model that is still being made narrower.", "Use a later checkpoint of that run."
        )
    config, weights = merge(layout, wide, gates)
    source.fields |= config.to_diff_dict() | {"architectures": source.fields["architectures"]}
    source.channels = {name: checksum(gate) for name, gate in gates.items()}
    merged = [tensor.name for name, tensor in source.tensors.items() if name not in weights]
    source.dropped |= dict.fromkeys([*merged, *(f"{GATE}/{name}" for name in gates)], MERGED)
    source.tensors = {name: LazyTensor(f"{WEIGHT}/{name}", tuple(t.shape), t.contiguous) for name, t in weights.items()}


def _split_off_extras(source: SourceModel, state: RunState) -> None:
    """Take out whatever was trained beside the stock model. Any other extra tensor is refused later."""
    source.classifier = take_extra(source.tensors, "classifier")
    if generator := take_extra(source.tensors, "generator"):
        embeddings = source.tensors[_EMBEDDINGS]
        if state.recorded("objective.disentangled"):
            source.tensors[_EMBEDDINGS] = embeddings.map(lambda difference: difference + generator[_EMBEDDINGS].read())
        generator.setdefault(_EMBEDDINGS, embeddings)
        source.generator = SourceModel(source.path, generator, has_own_config=True, is_exact=True)
        source.generator.fields = source.fields | _generator_fields(source.fields, generator)


def _generator_fields(fields: dict[str, Any], tensors: dict[str, LazyTensor]) -> dict[str, Any]:
    """A generator is the model with fewer heads of the same size."""
    feed_forward = [tensor for name, tensor in tensors.items() if name.endswith("intermediate.dense.weight")]
    inner, width = feed_forward[0].shape
    heads = width * fields["num_attention_heads"] // fields["hidden_size"]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": len(feed_forward)}
    return sizes | {"num_attention_heads": heads, "architectures": ["ElectraForMaskedLM"]}
