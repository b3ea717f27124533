"""Reading what embeddings are scored on: text pairs with scores, and retrieval in BEIR's layout."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pretrain.config.experiment import DataConfig
from pretrain.data.file_patterns import find_files
from pretrain.data.readers import check_start, read_passages
from pretrain.data.readers.base import Passage, Reading, ReadOptions
from pretrain.errors import DataSettingNeeded, UserError
from pretrain.storage.cache import Cache
from pretrain.storage.text import printable

_LAYOUT = (
    "BEIR's layout has corpus.jsonl and queries.jsonl, with _id and text, "
    "and qrels/test.tsv, with the header query-id, corpus-id and score."
)
_SCORED_PAIRS = "Give each record two texts and a score, in the columns sentence1, sentence2 and score."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SimilaritySet:
    firsts: Sequence[str]
    seconds: Sequence[str]
    scores: np.ndarray


@dataclass(frozen=True)
class RetrievalSet:
    queries: Sequence[str]
    """Those that have a relevant document."""
    documents: Sequence[str]
    gains: Sequence[Mapping[int, float]]
    """For each query, its relevant documents by their numbers. One that the corpus lacks has a negative number."""
    own_documents: Mapping[int, int]
    """The queries that are in the corpus themselves, with the same id and text. They are not retrieved."""


@dataclass(frozen=True)
class EmbeddingSets:
    similarity: SimilaritySet | None = None
    retrieval: RetrievalSet | None = None

    def __bool__(self) -> bool:
        return bool(self.similarity or self.retrieval)

    @classmethod
    def of_run(cls, data: DataConfig) -> "EmbeddingSets":
        """The run's settings for columns and formats are those of its own data."""
        plain = DataConfig(cache=data.cache)
        return cls(
            read_similarity(data.similarity, plain, "data.similarity") if data.similarity else None,
            read_retrieval(data.retrieval, plain, "data.retrieval") if data.retrieval else None,
        )


def read_similarity(name: str, data: DataConfig, key: str) -> SimilaritySet:
    options = replace(ReadOptions.of(data, "label", "number"), fields=("label", "score"))
    records = list(_records(name, options, Cache(data.cache), key, _SCORED_PAIRS))
    for number, (text, record) in enumerate(records, start=1):
        if not (text.strip() and (record.target or "").strip()):
            raise UserError(f"{key}: record {number:,} of {name} has fewer than two texts.", _SCORED_PAIRS)
        if not data.label_column and all((record.fields or {}).get(one) is not None for one in options.fields):
            raise UserError(f"{key}: {name} has both a label and a score.", "Remove the one that is no similarity.")
    scores = np.array([float(str(record.label)) for _, record in records])
    if len(set(scores.tolist())) < 2:
        raise UserError(f"{key}: {name} has no two different scores, so nothing correlates with them.", "Add pairs.")
    return SimilaritySet([text for text, _ in records], [str(record.target) for _, record in records], scores)


def retrieval_files(name: str, key: str, split: str = "test") -> list[str]:
    """The corpus, the queries and the judgements. `name` is the folder, or one of the files in its qrels/."""
    path = Path(name).expanduser()
    if path.is_file() and path.absolute().parent.name != "qrels":
        raise UserError(f"{key}: {name} is not in a folder qrels.", f"Name the folder of the whole set. {_LAYOUT}")
    folder = path.absolute().parent.parent if path.is_file() else path
    if not folder.is_dir():
        raise UserError(f"{key}: {name} is no local folder.", _LAYOUT)
    found = {stem: sorted(folder.glob(f"{stem}.*")) for stem in ("corpus", "queries", f"qrels/{split}")}
    if path.is_file():
        found[f"qrels/{split}"] = [path]
    for stem, files in found.items():
        if len(files) != 1:
            others = ", ".join(sorted(file.name for file in folder.glob("qrels/*"))) if "qrels" in stem else ""
            remedy = f"Name one of the files in its qrels/: {others}." if others else _LAYOUT
            raise UserError(f"{key}: {folder} has {len(files) or 'no'} files named {stem}.", remedy)
    return [str(file) for (file,) in found.values()]


def read_retrieval(name: str, data: DataConfig, key: str, split: str = "test") -> RetrievalSet:
    corpus, queries, judgements = retrieval_files(name, key, split)
    options, cache = ReadOptions(encoding=data.encoding, quoting=data.quoting), Cache(data.cache)
    relevant: dict[str, dict[str, float]] = {}
    wanted = replace(options, text_column="corpus-id", fields=("query-id", "score"))
    for number, (document, record) in enumerate(_records(judgements, wanted, cache, key, _LAYOUT), start=1):
        place = f"Record {number:,} of {judgements}"
        if (gain := _gain(_field(record, "score", place), place)) > 0:
            relevant.setdefault(_field(record, "query-id", place), {})[document.strip()] = gain
    asked = _by_id(queries, options, cache, key)
    for query in (query for query in relevant if query not in asked):
        raise UserError(f"{judgements} has the query {printable(query)!r}, which {queries} lacks.", "Add or remove it.")
    texts = _by_id(corpus, options, cache, key)
    numbers = {document: number for number, document in enumerate(sorted(texts))}
    absent = sorted({document for own in relevant.values() for document in own if document not in numbers})
    if not any(document in numbers for own in relevant.values() for document in own):
        raise UserError(f"{judgements} names no relevant document of {corpus}.", "Check that their ids are the same.")
    if absent:
        log.warning("%s lacks %d of the relevant documents, which count as missed", corpus, len(absent))
    places = numbers | {document: -number for number, document in enumerate(absent, 1)}
    return RetrievalSet(
        queries=[asked[query].whole for query in relevant],
        documents=[texts[document].whole for document in numbers],
        gains=[{places[document]: gain for document, gain in own.items()} for own in relevant.values()],
        own_documents={
            row: numbers[query]
            for row, query in enumerate(relevant)
            if query in texts and asked[query].text == texts[query].text and query not in relevant[query]
        },
    )


class _Entry(NamedTuple):
    text: str
    whole: str
    """The title goes before the text, as in BEIR."""


def _by_id(file: str, options: ReadOptions, cache: Cache, key: str) -> dict[str, _Entry]:
    texts: dict[str, _Entry] = {}
    for text, record in _records(
        file, replace(options, text_column="text", fields=("_id", "title")), cache, key, _LAYOUT
    ):
        if (name := _field(record, "_id", f"Record {len(texts) + 1:,} of {file}")) in texts:
            raise UserError(f"{file} has the id {printable(name)!r} twice.", "Give each record its own.")
        texts[name] = _Entry(text.strip(), f"{(record.fields or {}).get('title') or ''} {text}".strip())
    return texts


def _records(name: str, options: ReadOptions, cache: Cache, key: str, layout: str) -> Iterator[tuple[str, Passage]]:
    """Each document's whole text, and its last passage."""
    for file in find_files(name, key, cache.folder):
        reading, text = Reading(file.local(cache), options, str(file)), ""
        try:
            check_start(reading)
            for passage in read_passages(reading):
                text += passage.text
                if passage.ends_document:
                    yield text, passage
                    text = ""
        except DataSettingNeeded as error:  # a run's data.* keys are those of its own text
            raise UserError(error.problem, f"Fix the file. {layout}") from None
        if reading.first_skipped:
            log.warning("Skipped %d bad records. The first: %s", reading.skipped, reading.first_skipped.problem)


def _field(record: Passage, name: str, place: str) -> str:
    value: Any = (record.fields or {}).get(name)
    if value is None:
        raise UserError(f"{place} has no {name}.", _LAYOUT)
    return str(value).strip()


def _gain(text: str, place: str) -> float:
    try:
        if math.isfinite(gain := float(text)):
            return gain
    except ValueError:
        pass
    raise UserError(f"{place} has a score that is not a number.", "Write 1 for a relevant document, and 0 for another.")
