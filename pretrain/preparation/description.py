"""What `prepare` found, for a person to read."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import transformers

from pretrain.build.data import Data
from pretrain.data.store.shard import TARGET
from pretrain.data.store.source import Source
from pretrain.data.stream.mixing import Mixture
from pretrain.metrics.console import may_show_text
from pretrain.models.batch import Example
from pretrain.storage.text import printable

_BAR = 40
_EXAMPLES = 3
_EXAMPLE_TOKENS = 64
_REMOVED_CHARACTERS = 200


def source_rows(data: Data) -> dict[str, str]:
    """Without any of the text, so that a run's log may hold them."""
    if not isinstance(data.order, Mixture):
        return {"Format": data.sources[0].found} | _copy_rows(data)
    return {
        f"Source {number}": f"{source.name}: {weight:.1%} of the sequences, {source.corpus.num_tokens:,} tokens; "
        f"{source.found}"
        for number, (source, weight) in enumerate(zip(data.sources, data.order.fractions, strict=True))
    } | _copy_rows(data)


def _copy_rows(data: Data) -> dict[str, str]:
    named = [source.corpus for source in data.split.sources.eval.values()]
    split_off = 0 if named else data.validation.num_tokens
    rows = {}
    if tokens := data.left_out_tokens - split_off:
        count = data.whole.select(data.split.split.left_out.tolist()).num_documents - (
            0 if named else data.validation.num_documents
        )
        documents = f"{count:,} document{'s' * (count > 1)}, " if count > 0 else ""
        rows["Left out"] = f"{documents}{tokens:,} tokens of data.train, which are also validation text"
    if named and (tokens := sum(corpus.num_tokens for corpus in named) - data.validation.num_tokens):
        rows["Not scored"] = f"{tokens:,} tokens of data.eval, which the model has already been trained on"
    return rows


def removed_from(sources: Iterable[Source]) -> dict[str, int]:
    """A step that removed nothing is listed too."""
    removed: Counter[str] = Counter()
    for source in sources:
        removed.update(source.removed)
    return dict(removed)


def describe(data: Data, tokenizer: transformers.PreTrainedTokenizerBase, stores: list[str]) -> str:
    whole, shards = data.whole, [shard for source in data.sources for shard in source.shards]
    stats = [shard.stats for shard in shards]
    records = "examples" if all(source.corpus.is_preprocessed for source in data.sources) else "documents"
    counts = {
        records: whole.num_documents,
        "tokens": whole.num_tokens,
        "stored predictions": sum(one.predictions or 0 for one in stats),
        "target tokens": sum(shard.layout[TARGET]["count"] for shard in shards if TARGET in shard.layout),
        "empty records dropped": sum(one.dropped for one in stats),
        "bad records skipped": sum(one.skipped for one in stats),
    }
    steps = [
        f"{count:,} by {step}" for step, count in removed_from(data.sources).items() if step not in ("empty", "bad")
    ]
    rows = {
        "Data": ", ".join(f"{count:,} {name}" for name, count in counts.items() if count),
        **({"Removed": ", ".join(steps)} if steps else {}),
        **source_rows(data),
        "Unknown": f"{sum(one.unknown for one in stats) / whole.num_tokens:.2%} of the tokens",
        "Sequences": f"{data.order.position_after(1):,} per epoch, {data.validation.num_tokens:,} validation tokens",
        "Fingerprint": whole.fingerprint,
        "Store": ", ".join(stores),
    }
    lines = [f"{name:<12} {text}" for name, text in rows.items()]
    lines += ["", "Records by their length in tokens", *_histogram(np.sum([one.lengths for one in stats], axis=0))]
    if not may_show_text(sys.stdout):
        return "\n".join(lines)
    lines += _removed_examples(data)
    lines += ["", "The first examples, with {what the model sees -> what it predicts}"]
    lines += [_shown(data.train_examples.build(*data.order.at(position)), tokenizer) for position in range(_EXAMPLES)]
    return "\n".join(lines)


def _removed_examples(data: Data) -> Iterator[str]:
    for step in removed_from(data.sources):
        if texts := [text for source in data.sources for text in source.removed_examples.get(step, ())]:
            yield from ("", f"Some documents that {step} removed")
            for text in (" ".join(text.split()) for text in texts[:_EXAMPLES]):
                yield f"  {printable(text[:_REMOVED_CHARACTERS])}{' ...' * (len(text) > _REMOVED_CHARACTERS)}"


def _histogram(counts: np.ndarray) -> Iterator[str]:
    filled = np.flatnonzero(counts)
    for power in range(filled[0], filled[-1] + 1):
        span = f"{2**power // 2 + 1:,} to {2**power:,}" if power > 1 else f"{2**power}"
        yield f"{span:>24} {counts[power]:>13,} {'#' * -(-_BAR * counts[power] // counts.max())}".rstrip()


def _shown(example: Example, tokenizer: transformers.PreTrainedTokenizerBase) -> str:
    pieces = list(map(str, tokenizer.convert_ids_to_tokens(example.input_ids.tolist())))
    targets = example.targets
    for position, label in zip(*targets.get("mlm", ((), ())), strict=True):
        pieces[position] = f"{{{pieces[position]} -> {tokenizer.convert_ids_to_tokens(int(label))}}}"
    rest = " ..." if len(pieces) > _EXAMPLE_TOKENS else ""
    labels = "".join(f"  ({term}: {targets[term].labels[0]})" for term in ("nsp", "sop", "cls") if term in targets)
    if example.decoder_ids is not None:
        labels = f"  (and a target of {len(example.decoder_ids)} tokens)"
    return f"  {printable(' '.join(pieces[:_EXAMPLE_TOKENS]))}{rest}{labels}"
