"""A run's split of its data: made once, stored in its checkpoints, and respected by its later stages."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pretrain.build.data_files import DataFiles, Sources
from pretrain.build.data_migration import may_be_read_differently, positional_split
from pretrain.build.inputs import Inputs
from pretrain.checkpoints.state import RunState
from pretrain.checkpoints.state_migration import UNRECORDED
from pretrain.config.experiment import DataConfig
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.parts import file_key
from pretrain.data.store.shard import Shard
from pretrain.data.store.source import Source
from pretrain.data.stream.passages import NO_PASSAGES, PASSAGE, PassageSearch, distinct, is_among
from pretrain.data.stream.question_split import split_by_article
from pretrain.data.stream.validation_split import (
    History,
    Split,
    fingerprints,
    merged,
    spans_in,
    split_by_content,
    trained_on,
)
from pretrain.data.tasks import Executor
from pretrain.objectives.examples import Examples, JoinedExamples
from pretrain.storage.cache import Cache, digest

COLUMN = "data.column."

_READING_KEYS = "format text_column target_column label_column words_column layout quoting encoding".split()


class MixedValidation(JoinedExamples):
    """The automatic split of a mixture, which is also scored by source. A source may have no part in it."""

    def __init__(self, by_source: Mapping[int, Examples]) -> None:
        super().__init__(list(by_source.values()))
        self.by_source = by_source


@dataclass(frozen=True)
class RunSplit:
    split: Split
    holdout: float
    """The fraction that it was made with."""
    is_reread: bool
    """Whether a continued run's files give other tokens or documents than before, though they have not changed."""
    sources: Sources
    files: str
    search: PassageSearch

    def unseen_part(self, corpus: Corpus) -> Corpus:
        """Of a validation set."""
        if not len(self.split.spoiled):
            return corpus
        passages = self.search.passages(corpus)
        spans = merged(spans_in(passages)[is_among(passages, self.split.spoiled)])
        return corpus.without(spans.tolist()) if len(spans) else corpus

    @property
    def shards(self) -> list[list[Shard]]:
        return [source.shards for source in self.sources.train]

    @property
    def scored(self) -> np.ndarray:
        """The passages of `data.eval`."""
        return _scored(self.sources, self.search)

    def history_after(self) -> History:
        """The first time, this takes a pass over the training data."""
        return self.split.history.after(self.shards, self.search)

    def to_json(self) -> dict[str, Any]:
        facts = {"holdout": self.holdout, "files": self.files, "eval": eval_digest(self.sources)}
        return split_to_json(replace(self.split, history=self.history_after())) | facts


def split_to_json(split: Split) -> dict[str, Any]:
    history, arrays = split.history, {name: getattr(split, name) for name in ("validation", "left_out", "spoiled")}
    arrays |= {"reserved": history.reserved, "seen": history.seen, "trained_files": history.files}
    packed = {name: base64.b64encode(zlib.compress(array.tobytes())).decode() for name, array in arrays.items()}
    return packed | {"known_fraction": history.known_fraction}


def later_split(
    config: DataConfig, inputs: Inputs, sources: Sources, cache: Cache, executor: Executor, known: Split | History
) -> RunSplit:
    """That of a phase which follows another. Unless the split itself is `known`, it is made here."""
    search = PassageSearch(inputs.tokenizer, inputs.vocabulary.fingerprint, cache, executor)
    holdout = 0.0 if sources.eval else config.holdout
    split = known if isinstance(known, Split) else _by_content(sources, holdout, known, search, inputs)
    return RunSplit(split, holdout, False, sources, _files_digest(config, inputs.files), search)


def find_split(config: DataConfig, inputs: Inputs, sources: Sources, cache: Cache, executor: Executor) -> RunSplit:
    search = PassageSearch(inputs.tokenizer, inputs.vocabulary.fingerprint, cache, executor)
    files, holdout = _files_digest(config, inputs.files), config.holdout
    shards, state = [source.shards for source in sources.train], inputs.earlier and inputs.earlier.state
    if not (state and inputs.earlier and inputs.earlier.continues):
        history = _history(state, sources.train, holdout, search) if state else History()
        history = history if holdout else replace(history, reserved=NO_PASSAGES, released=history.reserved)
        split = _by_content(sources, 0.0 if sources.eval else holdout, history, search, inputs)
        return RunSplit(split, 0.0 if sources.eval else holdout, False, sources, files, search)

    # A run keeps its training data, whatever becomes of data.eval.
    stored, facts = state.identity["data"], describe_text(sources.train)
    is_changed = any(stored.get(key) not in (value, UNRECORDED) for key, value in facts.items())
    if state.data:
        split, holdout = split_from_json(state.data), state.data["holdout"]
        if is_reread := is_changed and state.data["files"] == files:  # only what was kept out before is unseen
            history = replace(split.history, files=fingerprints(shards))
            found = _by_content(sources, holdout, history, search, inputs)
            split = replace(found, spoiled=distinct(found.spoiled, split.spoiled))
    else:
        holdout = holdout if stored["data.validation_tokens"] or not sources.eval else 0.0
        is_reread = is_changed and may_be_read_differently(stored, facts, inputs)
        split = positional_split(stored, sources.train, [holdout], search, verifies=False)
    if not state.data or state.data["eval"] != eval_digest(sources):
        seen = trained_on(_scored(sources, search), shards, split.left_out, search)
        split = replace(split, spoiled=distinct(split.spoiled, seen))
    return RunSplit(split, holdout, is_reread, sources, files, search)


def describe_text(sources: Sequence[Source]) -> dict[str, Any]:
    """The part of a run's identity that follows from reading its files."""
    whole = Corpus.of([shard for source in sources for shard in source.shards])
    return {
        "data.documents": whole.num_documents,
        "data.tokens": whole.num_tokens,
        "data.fingerprint": whole.fingerprint,
        **{COLUMN + name: fingerprint for name, fingerprint in whole.other_fingerprints.items()},
        "data.documents_by_source": [
            [sum(shard.records for shard in shards) for shards in source.epochs] for source in sources
        ],
    }


def _files_digest(config: DataConfig, files: DataFiles) -> str:
    """If this is the same and the tokens are not, then a new version of pretrain or of a library is the cause."""
    contents = [[file_key(file, bool(files.max_tokens), files.cache) for file in group.files] for group in files.train]
    selection = [files.cleaning.settings, files.max_tokens] if files.cleaning or files.max_tokens else []
    return digest([contents, [getattr(config, key) for key in _READING_KEYS], *selection])


def _by_content(sources: Sources, holdout: float, history: History, search: PassageSearch, inputs: Inputs) -> Split:
    shards = [source.shards for source in sources.train]
    if holdout and inputs.objective.needs.label_kind == "answers":
        return split_by_article(shards, holdout, history, search)
    # The probe scores labels, so its texts need to be kept out only where labels are trained on.
    probed = (
        search.passages(sources.probe.corpus, as_text=True)
        if sources.probe and "cls" in inputs.objective.terms
        else NO_PASSAGES
    )
    return split_by_content(
        shards, holdout, _scored(sources, search), probed, history, search, bool(inputs.objective.classes)
    )


def _history(state: RunState, sources: Sequence[Source], holdout: float, search: PassageSearch) -> History:
    if state.data:
        return split_from_json(state.data).history
    stored, facts = state.identity["data"], describe_text(sources)
    if all(stored[key] != facts[key] for key in ("data.fingerprint", "data.documents_by_source")):
        return History()
    split = positional_split(stored, sources, [holdout, DataConfig().holdout], search, verifies=True)
    return split.history.after([source.shards for source in sources], search)


def split_from_json(stored: dict[str, Any]) -> Split:
    def array(name: str, dtype: Any = PASSAGE) -> np.ndarray:
        return np.frombuffer(zlib.decompress(base64.b64decode(stored[name])), dtype)

    history = History(array("reserved"), array("seen"), stored["known_fraction"], array("trained_files", "<u8"))
    validation, left_out = (array(name, "<i8").reshape(-1, 2) for name in ("validation", "left_out"))
    return Split(validation, left_out, array("spoiled"), history)


def _scored(sources: Sources, search: PassageSearch) -> np.ndarray:
    return distinct(*(search.passages(source.corpus) for source in sources.eval.values()))


def eval_digest(sources: Sources) -> str:
    return digest([[one.corpus.fingerprint, one.corpus.other_fingerprints] for one in sources.eval.values()])
