"""Carrying the place in each source from one phase to the next, so that no text comes twice before all has come once.

A phase that cuts a source into the same examples goes on in the same stream. Another length, or other files around
the same text, needs a new stream, which takes the text that is still unseen before any other.

A shuffled stream leaves that text in scraps of its own length, which is harmless only while it has taken little. So
one that will take more keeps to a portion of the source, spread over all of it, and leaves the rest in one piece.

Nothing is stored but each stream's start, and how far each phase came. All else is worked out again from those.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pretrain.build.data import Data, SourceTexts, texts_of, with_texts
from pretrain.build.earlier_run import StreamStart
from pretrain.config.phases import Phase
from pretrain.data.store.corpus import Corpus
from pretrain.data.stream import span_sets
from pretrain.data.stream.draws import below, draw
from pretrain.data.stream.mixing import Mixture, Order
from pretrain.data.stream.order import derive_seed
from pretrain.data.stream.validation_split import NO_SPANS, merged
from pretrain.objectives.base import Objective
from pretrain.storage.cache import digest

_MOST_SCATTERED = 1 << 14
"""Examples that can be cut out of a corpus one by one."""
_MOST_BROKEN = 0.25
"""The fraction of the next stream's sequences that doing so may cut short."""
_MARGIN = 1.02
_MOST_PIECES = 1024
_SEQUENCES_IN_A_PIECE = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reader:
    """A phase as it would read its data on its own."""

    phase: Phase
    objective: Objective
    data: Data
    expected: int
    """The examples that its length comes to."""
    taken: int
    """Those that it took, if it has ended. Otherwise the same."""
    has_started: bool


def carry_places(readers: Sequence[Reader], warns: bool) -> list[Data]:
    """Each phase's data, in the order that follows from the phases before it."""
    uses = [[_Use(reader, number) for number in range(len(reader.data.sources))] for reader in readers]
    ledger, result = _Ledger(uses, warns), []
    for number, (reader, own) in enumerate(zip(readers, uses, strict=True)):
        streams = [ledger.stream_for(use, number) for use in own]
        texts = [stream.texts_for(use) for stream, use in zip(streams, own, strict=True)]
        result.append(with_texts(reader.data, reader.phase.experiment, reader.objective, texts))
        for stream, count in zip(streams, _by_source(result[-1].order, reader.taken), strict=True):
            stream.taken += count
    return result


class _Use:
    """A source in one phase."""

    def __init__(self, reader: Reader, number: int) -> None:
        data = reader.data
        self.reader, self.number, self.source, self.whole = reader, number, data.sources[number], data.texts[number]
        self.expected = _by_source(data.order, reader.expected)[number]
        self.is_text = not self.source.corpus.is_indivisible
        keys = [_key(texts) for texts in data.texts]
        self.key = keys[number], keys[:number].count(keys[number])
        """Equal for uses that have the same examples. A source that a phase lists twice has two streams."""
        first = sum(source.corpus.num_tokens for source in data.sources[:number])
        self.spans = span_sets.without(
            np.array([[0, self.source.corpus.num_tokens]]), data.split.split.left_out - first
        )
        """What is trained on, in the source's tokens."""


@dataclass
class _Stream:
    use: _Use
    """The one that began it."""
    start: StreamStart
    parts: list[np.ndarray]
    """The tokens that it takes, one part after another."""
    taken: int = 0

    def texts_for(self, use: _Use) -> SourceTexts:
        """From where the stream stands now."""
        reader, start, texts = use.reader, self.start, use.whole.texts
        corpora = [epoch.corpus for epoch in texts]
        if len(self.parts) > 1:
            corpora = [use.source.corpus.select(part.tolist()) for part in self.parts]
            start = replace(
                start, content=digest([start.content, [one.fingerprint for one in corpora]]), is_parted=True
            )
        if start.is_parted or start.seed != use.whole.start.seed:
            cache = reader.data.caches[use.number]
            texts = [texts_of(reader.objective, corpus, start.seed, cache, use.source.name) for corpus in corpora]
        return SourceTexts(replace(start, sizes=list(map(len, texts)), carried=start.carried + self.taken), texts)


class _Ledger:
    def __init__(self, uses: Sequence[Sequence[_Use]], warns: bool) -> None:
        self._uses, self._warns = uses, warns
        every = [use for own in uses for use in own]
        self._library = span_sets.Library([use.source.shards for use in every])
        self._text = {use: self._library.from_source(use.spans, use.source.shards) for use in every}
        self._open: dict[tuple[str, int], _Stream] = {}
        self._seen = NO_SPANS
        """In the library's tokens: what the closed streams took, since the last complete epoch of that text."""

    def stream_for(self, use: _Use, phase: int) -> _Stream:
        if use.key not in self._open:
            for stream in [stream for stream in self._open.values() if self._displaces(use, stream.use, phase)]:
                self._close(stream, use)
            self._open[use.key] = self._begin(use, phase)
        return self._open[use.key]

    def _displaces(self, use: _Use, other: _Use, phase: int) -> bool:
        goes_on = any(own.key == other.key for own in self._uses[phase])
        return use.is_text and not goes_on and bool(len(span_sets.shared(self._text[use], self._text[other])))

    def _begin(self, use: _Use, phase: int) -> _Stream:
        reader, start = use.reader, use.whole.start
        if phase and not reader.has_started:
            seed = derive_seed("phase", reader.phase.experiment.seed, phase, use.number)
            start = replace(start, seed=seed, offset=0, carried=0, portion=())
        seen = span_sets.shared(use.spans, self._library.to_source(self._seen, use.source.shards))
        unseen = span_sets.without(use.spans, seen)
        if use.is_text and not (reader.has_started or start.offset or start.carried):
            start = replace(start, portion=self._plan_portion(use, phase, span_sets.size(unseen)))
        portion = _spread(use.source.corpus, unseen, start) if start.portion else NO_SPANS
        parts = [part for part in (portion, span_sets.without(unseen, portion), seen) if len(part)]
        return _Stream(use, start, parts if use.is_text else [use.spans])

    def _plan_portion(self, use: _Use, phase: int, unseen: int) -> Sequence[int]:
        """Its tokens and its number of pieces. Nothing, if no later stream needs the text to be left in one piece."""
        examples, successors = 0, list[_Use]()
        for number in range(phase, len(self._uses)):
            examples += sum(other.expected for other in self._uses[number] if other.key == use.key)
            if successors := [other for other in self._uses[number] if self._displaces(other, use, number)]:
                break
        tokens = examples / sum(use.whole.start.sizes) * span_sets.size(use.spans)
        if not successors or tokens >= unseen or _can_scatter(examples, tokens / unseen, use, successors[0]):
            return ()
        longest = max(one.reader.objective.max_length for one in (use, *successors))
        tokens = min(math.ceil(tokens * _MARGIN) + use.reader.objective.max_length, unseen)
        return [tokens, min(max(1, min(tokens, unseen - tokens) // (_SEQUENCES_IN_A_PIECE * longest)), _MOST_PIECES)]

    def _close(self, stream: _Stream, successor: _Use) -> None:
        use, (start, by_part) = stream.use, stream.texts_for(stream.use)
        del self._open[use.key]
        taken, first, left = [NO_SPANS], 0, start.offset + start.carried
        for number, (part, texts) in enumerate(zip(stream.parts, by_part, strict=False)):
            count = min(left, len(texts))
            # An estimate may have been a little off, so a stream that was planned to be scattered gets some slack.
            if 0 < count < len(texts) and _can_scatter(count // 2, count / len(texts) / 2, use, successor):
                examples, epochs = replace(start, offset=0, carried=0).stream.take(first + np.arange(count))
                taken.append(span_sets.picked(part, merged(texts.spans(examples - first, epochs))))
            elif count == len(texts) or (count and start.portion and not number):
                taken.append(part)
            elif count and self._warns and not successor.reader.has_started:
                log.warning(
                    "Phase %s cuts %s into other sequences than phase %s, which was not planned to leave text for it. "
                    "So up to %s of that text will come a second time",
                    *(successor.reader.phase.name, use.source.name, use.reader.phase.name, f"{count / len(texts):.0%}"),
                )
            first, left = first + count, left - count
        seen = merged(
            np.concatenate([self._seen, self._library.from_source(merged(np.concatenate(taken)), use.source.shards)])
        )
        has_ended_an_epoch = not len(span_sets.without(self._text[use], seen))
        self._seen = span_sets.without(seen, self._text[use]) if has_ended_an_epoch else seen


def _key(texts: SourceTexts) -> str:
    """A record is the same example at any length."""
    corpora = [epoch.corpus for epoch in texts.texts]
    if corpora[0].is_indivisible:
        return digest([[corpus.fingerprint for corpus in corpora], texts.start.sizes])
    return texts.start.content


def _by_source(order: Order, examples: int) -> list[int]:
    return order.source_positions(examples) if isinstance(order, Mixture) else [examples]


def _can_scatter(examples: int, fraction: float, use: _Use, successor: _Use) -> bool:
    growth = successor.reader.objective.max_length / use.reader.objective.max_length - 1
    return examples <= _MOST_SCATTERED and fraction * growth <= _MOST_BROKEN


def _spread(corpus: Corpus, spans: np.ndarray, start: StreamStart) -> np.ndarray:
    """A piece at a random place in each of that many equal stretches of the spans. Short documents stay whole."""
    (tokens, count), total = start.portion, span_sets.size(spans)
    stretches = np.array([total * number // count for number in range(count + 1)])
    lengths = np.minimum(-(-tokens // count), np.diff(stretches))
    chances = draw(np.uint64(derive_seed("portion", start.seed)), np.arange(count))
    begins = stretches[:-1] + below(chances, np.diff(stretches) - lengths + 1)
    pieces = span_sets.picked(spans, np.stack([begins, begins + lengths], axis=1))
    # Edges move outwards only, so the portion is never smaller than planned.
    reach = tokens // count // (4 * _SEQUENCES_IN_A_PIECE)
    edges = np.stack([corpus.documents_around(pieces[:, 0])[0], corpus.documents_around(pieces[:, 1] - 1)[1]], axis=1)
    return span_sets.shared(spans, merged(np.where(abs(edges - pieces) <= reach, edges, pieces)))
