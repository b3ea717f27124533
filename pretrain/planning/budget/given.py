"""What the user has decided, and what is left for a proposal."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from pretrain.build.starting_point import is_architecture
from pretrain.config.config_file import settings_of
from pretrain.config.experiment import Experiment, as_list
from pretrain.config.phases import keys_set_by, phases_of
from pretrain.data.file_patterns import find_files
from pretrain.data.store.bundles import is_store
from pretrain.engine.choices import with_known_names
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.engine.json_merge import take_from_json
from pretrain.errors import PretrainError, UserError
from pretrain.models.learning_rate import UNTRAINED
from pretrain.objectives import find_objective
from pretrain.storage.cache import Cache

_PARTS = {
    "model": ("model.name", "model.overrides", "start.checkpoint"),
    "tokenizer": ("tokenizer.name", "tokenizer.kind", "tokenizer.vocab_size"),
    "sequence length": ("data.max_length",),
    "batch": ("batch.tokens", "batch.sequences"),
    "ramp": ("batch.ramp",),
    "masking": ("objective.",),
    "optimizer": ("optimizer.",),
    "schedule": ("schedule.",),
}
"""Keys that make sense only together, by how they begin."""
_INDEPENDENT = ("objective.eval_mask_rate", "objective.join_documents")
_WHOLE_SECTIONS = {"model": "model", "tokenizer": "tokenizer", "objective": "masking"}
"""Once such a part is the user's, no other key of its section is proposed."""
_PER_PHASE = ("sequence length", "batch")
"""One phase may set these, and leave those of the others open."""


@dataclass(frozen=True)
class Given:
    experiment: Experiment
    """With the keys that its DeepSpeed JSON sets."""
    keys: frozenset[str]
    kept: frozenset[str]
    """The parts that the user has decided."""
    is_pretrained: bool

    @classmethod
    def of(cls, experiment: Experiment, ranks: int = 1, keep: Collection[str] = ()) -> "Given":
        """`keep` names keys that count as set although they have their default."""
        if experiment.deepspeed is not None:
            json_file = DeepSpeedJson.read(experiment.deepspeed)
            if json_file.get(total := "scheduler.params.total_num_steps"):
                raise json_file.error(total, "fixes the run's length, which --budget chooses.", 'Write "auto".')
            experiment = take_from_json(with_known_names(experiment), json_file, ranks)
        defaults, name = settings_of(Experiment()), experiment.model.name
        keys = {key for key, value in settings_of(experiment).items() if value != defaults.get(key)} | set(keep)
        in_phases = {key for entry in experiment.phases for key in keys_set_by(entry)} - {"objective.name"}
        kept = {part_of(key) for key in keys} | {part_of(key) for key in in_phases} - {"model", *_PER_PHASE}
        kept |= {"schedule"} if experiment.phases else set()
        is_pretrained = bool(experiment.start.checkpoint) or not (
            not name or is_architecture(name) or name.endswith(UNTRAINED)
        )
        if is_pretrained or _reads_store(experiment):
            kept.add("tokenizer")
        _refuse_unsuited(experiment, "model" in kept)
        return cls(with_known_names(experiment), frozenset(keys), frozenset(filter(None, kept)), is_pretrained)

    def leaves_open(self, key: str) -> bool:
        part = _WHOLE_SECTIONS.get(key.partition(".")[0]) or part_of(key)
        return key not in self.keys and part not in self.kept


def part_of(key: str) -> str | None:
    return next((part for part, starts in _PARTS.items() if key.startswith(starts) and key not in _INDEPENDENT), None)


def _reads_store(experiment: Experiment) -> bool:
    data = phases_of(experiment)[0].experiment.data
    with suppress(PretrainError):  # the data may be on another machine
        return any(map(is_store, find_files(as_list(data.train), "data.train", Cache(data.cache).folder)))
    return False


def _refuse_unsuited(experiment: Experiment, has_model: bool) -> None:
    names = [phase.experiment.objective.name for phase in phases_of(experiment)]
    for name in names:
        if find_objective(name).needs.column:
            raise UserError(
                f"--budget proposes pretraining on plain text, but objective.name: {name} trains on labelled records.",
                "Leave --budget out to see what the run costs. `pretrain finetune` has settings for such tasks.",
            )
    if not has_model and (names[-1] != "mlm" or set(names) - {"mlm", "lm"}):
        raise UserError(
            f"--budget chooses among masked ModernBERTs, but the experiment trains {' and '.join(names)}.",
            "Name a model in model.name, and the rest is fitted around it.",
        )
    if experiment.compress.width or experiment.start.restore == "everything":
        key = "compress.width" if experiment.compress.width else "start.restore: everything"
        raise UserError(f"--budget cannot choose the length of a run with {key}.", "Leave --budget out.")
