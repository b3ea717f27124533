"""From the data's files to their shards. This is a run's long work."""

from dataclasses import replace

from pretrain.build.data_files import DataFiles, FileGroup, Sources
from pretrain.build.inputs import Inputs
from pretrain.data.files import DataFile
from pretrain.data.readers.examples import Conventions
from pretrain.data.store.bundles import Tokenized, bundles_of, is_store
from pretrain.data.store.pairs import PairEncoder
from pretrain.data.store.parts import PartReader
from pretrain.data.store.prepared import Store, open_store
from pretrain.data.store.questions import QuestionEncoder
from pretrain.data.store.rewriting import trimmed
from pretrain.data.store.selection import Selection
from pretrain.data.store.sharding import Sharder
from pretrain.data.store.source import Source, build_source, selected_source
from pretrain.data.store.tokenizing import TextEncoder
from pretrain.data.tasks import Executor
from pretrain.errors import UserError, redact
from pretrain.storage.text import printable


def tokenize(inputs: Inputs, executor: Executor) -> Sources:
    """Ranks that share the cache divide the work without communicating."""
    files, cache, (encoder, conventions) = inputs.files, inputs.files.cache, _encoding(inputs)
    for group in files.train:
        _refuse_stores_beside_text(group, files)
    # The validation files are small and come first, so that a mistake in one is reported early.
    whole = [*files.eval.values(), *(group for group in files.train if not files.selects_from(group))]
    bundles = [bundles_of(group.files, cache) for group in whole]
    sharder = Sharder(encoder, conventions, files.options, cache, executor)
    made = iter(sharder.shards([bundle for own in bundles for bundle in own if not is_store(bundle[0])]))

    def store(file: DataFile) -> tuple[DataFile, Store]:
        return file, open_store(file.local_folder(cache), inputs.vocabulary, cache, executor, files.checks_stores)

    def source(group: FileGroup, firsts: list[DataFile]) -> Source:
        parts: list[Tokenized | tuple[DataFile, Store]] = []
        for file in firsts:
            parts += [store(file)] if is_store(file) else next(made)
        return build_source(_name(group), group.key, parts, cache)

    sources = (source(group, [bundle[0] for bundle in own]) for group, own in zip(whole, bundles, strict=True))
    sets = {name: next(sources) for name in files.eval}
    reader = PartReader(encoder, conventions, files.options, files.cleaning, cache)

    def trained(group: FileGroup) -> Source:
        if not files.selects_from(group):
            return _with_settings(next(sources), files, conventions.unknown_id, executor)
        shards, removed = Selection(group.files, files.max_tokens, reader, executor).shards(inputs.tokenizer.decode)
        return selected_source(_name(group), shards, files.cleaning.settings if files.cleaning else None, removed)

    return Sources(list(map(trained, files.train)), sets)


def _encoding(inputs: Inputs) -> tuple[TextEncoder, Conventions]:
    objective, tokenizer, options = inputs.objective, inputs.tokenizer, inputs.files.options
    has_labels, has_words = options.needs_column == "label", options.words_column or options.label_kind == "tags"
    second = tokenizer if has_labels else inputs.target_tokenizer
    encoder_class = QuestionEncoder if options.label_kind == "answers" else TextEncoder
    encoder = (
        PairEncoder(tokenizer, objective.vocabulary.sep_id)
        if options.label_kind == "pairs"
        else encoder_class(tokenizer, objective.needs.sentences, second, has_labels, bool(has_words))
    )
    pieces, unknown_id = tokenizer.get_vocab(), tokenizer.unk_token_id
    # Reading needs no surfaces, and they would bring the whole tokenizer to every worker.
    vocabulary = replace(objective.vocabulary, surfaces=list)
    decoder = tokenizer.backend_tokenizer.decoder if tokenizer.is_fast else None
    return encoder, Conventions(
        vocabulary, pieces, unknown_id, objective.config.name, encoder.target_size, encoder.encoder, decoder
    )


def _name(group: FileGroup) -> str:
    return printable(redact(", ".join(group.entries)))


def _refuse_stores_beside_text(group: FileGroup, files: DataFiles) -> None:
    stores = list(filter(is_store, group.files))
    if stores and (files.selects_from(group) or (len(stores) > 1 and files.cleaning.dedups)):
        raise UserError(
            f"data.train: {_name(group)} has a prepared store beside other data, which data.filters, data.dedup and "
            "data.max_tokens cannot treat as one text.",
            "Unset them, or make each a source of its own with data.weights.",
        )


def _with_settings(source: Source, files: DataFiles, unknown_id: int | None, executor: Executor) -> Source:
    """A prepared store has no text to clean, but the experiment that made it may name it, and take a part of it."""
    if files.cleaning and any(store.cleaning != files.cleaning.settings for store in source.stores):
        raise UserError(
            f"data.train: {source.name} was prepared with other data.filters or data.dedup, and has no text to clean.",
            "Unset them to train on the store as it is, or prepare the text again.",
        )
    if not files.max_tokens or source.corpus.num_tokens <= files.max_tokens:
        return source
    if source.corpus.is_preprocessed:
        raise UserError(f"{source.name} holds preprocessed examples, but data.max_tokens takes documents.", "Unset it.")
    shards = trimmed(source.shards, files.max_tokens, unknown_id, executor, files.cache)
    return replace(source, epochs=[shards], store=None)
