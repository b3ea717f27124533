"""All that is quick to find and to check: the data's files, the tokenizer, the model's config and the objective."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from pretrain.build.data_files import DataFiles, Sources, find_data_files
from pretrain.build.earlier_run import EarlierRun, find_earlier_run
from pretrain.build.embedding import choose_embedding, refuse_unchosen_objective
from pretrain.build.embedding_sets import EmbeddingSets
from pretrain.build.given_model import (
    check_class,
    check_config,
    check_stored_class,
    refuse_changing_settings,
    warn_of_low_learning_rate,
)
from pretrain.build.length import fixed_length, length_limit, trained_length
from pretrain.build.minimal_pairs import KEY, read_pairs
from pretrain.build.pair_tokens import PairTokens, check_scores_sentences, tokenize_pairs
from pretrain.build.phase_overrides import overrides_in_phase
from pretrain.build.room import check_room
from pretrain.build.starting_point import StartingPoint
from pretrain.build.task import set_up_task
from pretrain.build.teacher import check_teaches, find_teacher, teacher_folder
from pretrain.build.tokenizers import ChosenTokenizer, choose_target_tokenizer, choose_tokenizer, with_added_words
from pretrain.build.vocabulary_change import config_for
from pretrain.config.experiment import DEFAULT_LENGTH, DataConfig, Experiment, TokenizerConfig
from pretrain.config.phases import Phase
from pretrain.distributed import ALONE, Ranks
from pretrain.errors import UserError
from pretrain.models.building import ModelSource, build_model, check_length
from pretrain.models.embedding import Embedding
from pretrain.models.given import GivenModel
from pretrain.models.layers import check_layers, with_depth
from pretrain.models.presets import TRAINED_NAMESAKES
from pretrain.models.subclasses import CUSTOM_CLASS
from pretrain.models.teacher import TeacherSource
from pretrain.objectives import checked_objective
from pretrain.objectives.base import Objective
from pretrain.objectives.builtin.contrastive import Contrastive
from pretrain.objectives.builtin.distill import TaughtHead
from pretrain.objectives.builtin.lm import CAUSAL, is_causal_only_here
from pretrain.storage.cache import Cache
from pretrain.tokenization.fitting import fit_tokenizer
from pretrain.tokenization.tokenizer import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    files: DataFiles
    chosen_tokenizer: ChosenTokenizer
    target_tokenizer: transformers.PreTrainedTokenizerBase | None
    """None if the data has no targets."""
    source: ModelSource
    model_class: type
    config: transformers.PreTrainedConfig
    objective: Objective
    length_limit: int | None = None
    """If the records decide the sequence length, the most that the model takes."""
    tokenized: Sources | None = None
    """Set once a task's files have been read for their classes."""
    earlier: EarlierRun | None = None
    given: GivenModel | None = None
    """The model that was passed in from Python, which then takes the place of `model.name`."""
    pairs: PairTokens | None = None
    """Those of `data.minimal_pairs`."""
    embedding: Embedding | None = None
    """Set if the objective trains embeddings, or if there are `embedding_sets`."""
    embedding_sets: EmbeddingSets = EmbeddingSets()  # noqa: RUF009 - it is frozen
    teacher: TeacherSource | None = None

    @property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        return self.chosen_tokenizer.tokenizer

    @property
    def vocabulary(self) -> Vocabulary:
        return self.objective.vocabulary


def resolve_inputs(
    experiment: Experiment,
    start: StartingPoint,
    ranks: Ranks = ALONE,
    trains: bool = True,
    cache: Cache | None = None,
    store: str | None = None,
    given: GivenModel | None = None,
    first_files: DataFiles | None = None,
    phases: Sequence[Phase] = (),
) -> Inputs:
    """Without `trains`, `data.train` is not looked at. `store` is where a prepared store will need room.

    If the experiment is one of several `phases`, a later one gets its tokenizer from the first one's files.
    """
    data = experiment.data
    with ranks.together():
        objective_class = checked_objective(experiment.objective)
    files = find_data_files(data, objective_class, cache or Cache(data.cache), trains, ranks)
    with ranks.together():
        _check_data_settings(data, objective_class, experiment.objective.name)
        if data.minimal_pairs:
            check_scores_sentences(objective_class, experiment.objective.name)
        pairs = read_pairs(data.minimal_pairs, data, data.pairs_per_set, key=KEY) if data.minimal_pairs else []
        source = ModelSource(start.model_name, given.fields, True) if given else _find_source(start)
        embedding_sets = EmbeddingSets.of_run(data)
        if trains:
            refuse_unchosen_objective(experiment.objective, start, source, given)
        teacher = find_teacher(experiment, objective_class) if experiment.teacher.name else None
        overrides = overrides_in_phase(experiment, phases, source.fields)
        overrides |= _fewer_layers(experiment.model.layers, source, start)
        if not (given or start.continues):  # which goes on with the model that it has
            source.check(overrides)
        check_stored_class(source, start, given)
        length = fixed_length(data.max_length, objective_class, start)
        config = source.config(overrides, None)
        model_class = _checked_model_class(config, objective_class, length or 0, data)
        _check_causality(experiment.objective.name, config.model_type, None if first_files else start, phases)
        if given:
            refuse_changing_settings(experiment)
            check_class(given, model_class, experiment.objective.name)
            if not start.state:
                warn_of_low_learning_rate(given, experiment)
        if trains and start.restore != "resume":
            check_room(files, store)
    with ranks.together():
        named = _with_teachers_tokenizer(experiment, phases, start, source)
        chosen = choose_tokenizer(named, first_files or files, start, source, objective_class.needs.sentinels)
        config = config_for(chosen, source, overrides, model_class)
        if experiment.tokenizer.adds_words and not start.folder:
            chosen = with_added_words(chosen, experiment.tokenizer, first_files or files)
            config.vocab_size = max(config.vocab_size, max(chosen.original_ids, default=0) + 1)

        fit_tokenizer(chosen.tokenizer, model_class, config, objective_class.needs.layout)
        vocabulary, embedding = Vocabulary.of(chosen.tokenizer), None
        if issubclass(objective_class, Contrastive) or embedding_sets:
            embedding = choose_embedding(experiment.objective, start, source, given, vocabulary)
        limit = None if length else length_limit(model_class, config)
        limit = limit and min(limit, objective_class.needs.default_limit or limit)
        if limit and issubclass(objective_class, Contrastive) and embedding and embedding.max_length:
            limit = min(limit, embedding.max_length)
        if limit and not trains:
            limit = min(limit, trained_length(chosen.tokenizer, start))
        length = length or min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH)
        objective = objective_class(experiment.objective, vocabulary, length)
        objective.use_tokenizer(chosen.tokenizer)
        if isinstance(objective, Contrastive) and embedding:
            objective.use_embedding(embedding, chosen.tokenizer)
            files = files.with_prefixes(objective.prefixes)
        if isinstance(objective.head, TaughtHead) and teacher:
            check_teaches(teacher, chosen.tokenizer.get_vocab(), length)
            objective.head.source = teacher
        set_up_task(objective, data, config, start)
        target = None
        if files.options.has_targets:
            is_used = bool(objective.needs.column)
            target = choose_target_tokenizer(experiment.tokenizer.target, files, start, source, is_used)
            if target:
                fit_tokenizer(target, model_class, config)
            target = target or chosen.tokenizer
            objective.target_vocabulary = Vocabulary.of(target)
        objective.configure(config)
        if given:
            check_config(source, config)
        else:
            vars(config).pop(CUSTOM_CLASS, None)
        earlier = find_earlier_run(experiment.model.name, start, source.is_trained, objective.needs.column == "label")
    tokens = (
        tokenize_pairs(pairs, chosen.tokenizer, objective, length_limit(model_class, config), ranks) if pairs else None
    )
    return Inputs(
        files=files,
        chosen_tokenizer=chosen,
        target_tokenizer=target,
        source=source,
        model_class=model_class,
        config=config,
        objective=objective,
        length_limit=limit,
        earlier=earlier,
        given=given,
        pairs=tokens,
        embedding=embedding,
        embedding_sets=embedding_sets,
        teacher=teacher,
    )


def _find_source(start: StartingPoint) -> ModelSource:
    name = start.model_name
    if name in TRAINED_NAMESAKES and not start.state:
        raise UserError(
            f"model.name: {name} could be the trained model, or its architecture with random weights.",
            f"Write {TRAINED_NAMESAKES[name]} for the first, or {name}-random for the second.",
        )
    return ModelSource.find(name)


def _with_teachers_tokenizer(
    experiment: Experiment, phases: Sequence[Phase], start: StartingPoint, source: ModelSource
) -> TokenizerConfig:
    """For a student that would get a new tokenizer, also in its phases without a teacher."""
    config, every = experiment.tokenizer, [experiment, *(phase.experiment for phase in phases)]
    taught = next((one for one in every if one.teacher.name), None)
    if taught and not (config.name or start.folder) and (config.replace or not source.is_trained):
        return replace(config, name=teacher_folder(taught))
    return config


def _fewer_layers(layers: Sequence[int] | None, source: ModelSource, start: StartingPoint) -> dict[str, Any]:
    """The overrides that `model.layers` implies. The checkpoint of a run that goes on has only those layers."""
    if not layers:
        return {}
    config = source.config({}, None)
    if not start.continues:
        if start.state or not source.is_trained:
            problem = (
                "model.layers chooses among the layers of a pretrained model, and not of a preset or a checkpoint."
            )
            raise UserError(problem, "Name a hub id or a folder in model.name, such as a run's model/.")
        check_layers(config, layers)
    return with_depth(config, len(layers))


def _check_data_settings(data: DataConfig, objective: type[Objective], name: str) -> None:
    if data.max_length is not None and data.max_length < objective.needs.min_length:
        raise UserError(f"data.max_length is {data.max_length}.", f"It must be at least {objective.needs.min_length}.")
    if data.max_tokens and data.train and objective.needs.column == "label":
        problem = "data.max_tokens takes the starts of the files, where a table may have only some of its labels."
        raise UserError(problem, f"Unset it for {name}, or give it a file with a random sample of the records.")
    if data.words_column and (objective.needs.column or not objective.needs.accepts_words_column):
        remedy = "Use data.text_column." if objective.needs.label_kind == "tags" else "Use objective.segmenter."
        raise UserError(f"{name} cannot use data.words_column.", remedy)


def _check_causality(objective: str, family: str, start: StartingPoint | None, phases: Sequence[Phase]) -> None:
    """A family without a causal class is causal only on its way to another objective. A later phase has no `start`."""
    if is_causal_only_here(objective, family) and phases and phases[-1].experiment.objective.name in CAUSAL:
        raise UserError(
            f"transformers cannot load a causal {family}, so its run cannot end with objective.name: {objective}.",
            "List phases, and end them with one of mlm. Or name a model such as gpt2-base or bert-base.",
        )
    trained = start.state.recorded("objective.name") if start and start.state else ""
    if is_causal_only_here(trained, family) and objective not in CAUSAL:
        log.warning("The checkpoint was trained with causal attention. For %s, it attends both ways", objective)


def _checked_model_class(
    config: transformers.PreTrainedConfig, objective: type[Objective], max_length: int, data: DataConfig
) -> type:
    """The config has no vocabulary yet, so that a mistake is reported before a tokenizer is trained."""
    model_class = objective.head_class.model_class(config)
    for key in (key for key in ("probe", "similarity", "retrieval") if getattr(data, key)):
        if config.is_encoder_decoder or model_class.__name__.endswith("ForSequenceClassification"):
            raise UserError(f"data.{key} cannot read the hidden states of a {model_class.__name__}.", "Leave it out.")
    with torch.device("meta"):
        check_length(build_model(model_class, config, seed=0), max_length)
    return model_class
