"""How a run's model embeds texts: as the starting model does, except where the experiment says otherwise."""

from dataclasses import replace
from pathlib import Path

from pretrain.build.starting_point import StartingPoint
from pretrain.config.experiment import ObjectiveConfig
from pretrain.config.values import Unchosen
from pretrain.conversion.formats.huggingface import embedding_folder
from pretrain.conversion.sentence_files import is_embedding_model, read_embedding
from pretrain.errors import UserError
from pretrain.models.building import ModelSource
from pretrain.models.embedding import Embedding
from pretrain.models.given import GivenModel
from pretrain.tokenization.tokenizer import Vocabulary


def choose_embedding(
    config: ObjectiveConfig, start: StartingPoint, source: ModelSource, given: GivenModel | None, vocabulary: Vocabulary
) -> Embedding:
    folder = _embedding_model(start, source, given)
    own = read_embedding(folder, str(start.folder or source.name)) if folder else Embedding()
    if own.lowercases and vocabulary.keeps_case:
        problem = f"{source.name} sets do_lower_case in sentence_bert_config.json, but its tokenizer keeps the case."
        raise UserError(problem, "Set it to false there, or give the model a tokenizer that lowercases.")
    if own.similarity not in ("cosine", "dot"):
        problem = f"{source.name} compares embeddings by {own.similarity}, but only cosine and dot are supported."
        raise UserError(problem, "Set similarity_fn_name to one of those in config_sentence_transformers.json.")
    prompts = dict(own.prompts)
    if config.query_prefix is not None:
        prompts["query"] = config.query_prefix
    if config.document_prefix is not None:
        prompts |= dict.fromkeys({"document"} | (prompts.keys() & {"passage", "corpus"}), config.document_prefix)
    return replace(own, pooling=config.pooling or own.pooling, prompts=prompts)


def refuse_unchosen_objective(
    config: ObjectiveConfig, start: StartingPoint, source: ModelSource, given: GivenModel | None
) -> None:
    """For a new run. The default would spoil an embedding model, and its loss would not show that."""
    if (
        isinstance(config.name, Unchosen)
        and start.restore in (None, "weights")
        and _embedding_model(start, source, given)
    ):
        name = start.folder or (given.model.name_or_path if given else source.name)
        raise UserError(
            f"{name} is an embedding model, and objective.name is not set.",
            "Set it to contrastive to train the embeddings, with objective.pairs: spans if the data is plain text. "
            "Or set it to mlm, which spoils them until a contrastive run follows.",
        )


def _embedding_model(start: StartingPoint, source: ModelSource, given: GivenModel | None) -> Path | None:
    """A model in memory has no pooling or prompts, but the folder that it was loaded from may."""
    if start.folder:
        return start.folder if is_embedding_model(start.folder) else None
    name = given.model.name_or_path if given else source.name
    return embedding_folder(name) if name and source.is_trained else None
