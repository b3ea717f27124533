"""Queries with their positives and hard negatives, in the layouts of sentence-transformers, BGE, Tevatron and DPR."""

import ast
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pretrain.data.readers.base import (
    NAME_THE_PAIRS,
    WORD_BREAK,
    BadRecord,
    Passage,
    Reading,
    ReadOptions,
    passages_of,
)
from pretrain.data.readers.column_choice import field_like, listed, named, plain
from pretrain.data.readers.text_values import document_in
from pretrain.errors import DataSettingNeeded

# For each role, the first group that has a column decides. Two columns of one group are ambiguous.
QUERY_NAMES = (["query", "anchor"], ["question", "question1", "sentence1", "text1", "premise"], ["title"])
_POSITIVE_NAMES = (
    ["positive", "positives", "pos", "positive_passages", "positive_ctxs"],
    ["question2", "sentence2", "text2", "hypothesis"],
    ["document", "passage", "context", "answer", "response", "text", "body", "content", "abstract"],
)
_NEGATIVE = re.compile(r"(hard[ _-]?)?neg(ative)?s?([ _-]?(passage|ctx|doc|document|text|sentence)s?)?([ _-]?\d+)?")
_JUDGEMENT = re.compile(r"is[ _-].*|(?!pos|neg).*(label|score|relevan|similar|related).*")
_WRITTEN_LIST = re.compile(r"""\[\s*(["'].*["']\s*|\{\s*["'].*\}\s*)?\]""", re.DOTALL)

Record = Mapping[str, Any]


class _Columns(NamedTuple):
    query: str
    positive: str


def layout_of(prefixes: tuple[str, str]) -> str:
    """What a shard of pairs says that it is made for. Its tokens include the prefixes."""
    return "contrastive" + " with the prefixes {!r} and {!r}".format(*prefixes) * any(prefixes)


def pairs(
    reading: Reading,
    unit: str,
    items: Iterable[tuple[int, Any]],
    parse: Callable[[Any], Any],
    fields_of: Callable[[Record], Record | None],
) -> Iterator[Passage]:
    """A document for each positive. Its text is the query, and its target the positive followed by the negatives."""
    options, columns = reading.options, None
    (query_prefix, document_prefix), reading.made_for = options.prefixes, layout_of(options.prefixes)

    def as_passages(item: Any) -> list[Passage]:
        nonlocal columns
        if not isinstance(record := parse(item), dict):
            raise BadRecord("not a JSON object", 'Each record must look like {"query": "...", "positive": "..."}.')
        negatives = [name for name in record if _NEGATIVE.fullmatch(plain(name))]
        if not columns:
            columns = _choose(record, options)
            reading.details += [f"query in {columns.query[:30]!r}", f"positive in {columns.positive[:30]!r}"]
            reading.details.append(f"hard negatives in {listed(negatives)}" if negatives else "no hard negatives")
        query = document_in(record, field_like(record, columns.query))
        positives = _texts(record[field_like(record, columns.positive)], columns.positive)
        if not (query.strip() and positives):
            raise BadRecord(f"its {'positive' if positives == [] else 'query'} is empty")
        others = [document_prefix + text for name in negatives for text in _texts(record[name], name)]
        targets = (WORD_BREAK.join([document_prefix + text, *others]) for text in positives)
        return [one for target in targets for one in passages_of(query_prefix + query, target, None, fields_of(record))]

    return itertools.chain.from_iterable(reading.each(unit, items, as_passages))


def as_record(query: str, target: str, options: ReadOptions) -> dict[str | int, object]:
    """A record that would be read as this query and target, if there are no prefixes."""
    positive, *negatives = target.split(WORD_BREAK)
    return {options.text_column or "query": query, options.target_column or "positive": positive, "neg": negatives}


def _choose(record: Record, options: ReadOptions) -> _Columns:
    query = _role(record, options.text_column, QUERY_NAMES, "data.text_column", "query")
    rest = [name for name in record if name != query]
    positive = _role(rest, options.target_column, _POSITIVE_NAMES, "data.target_column", "positive")
    judgements = [name for name in record if name not in (query, positive) and _JUDGEMENT.fullmatch(plain(name))]
    is_certain = options.target_column or plain(query) == "title" or plain(positive) in _POSITIVE_NAMES[0]
    if judgements and not is_certain:
        raise BadRecord(
            f"the pairs have a {listed(judgements[:1])}, but contrastive training takes every pair as a match",
            f"Keep only the pairs that match. Then remove that column, or set data.target_column: {positive}.",
            DataSettingNeeded,
        )
    return _Columns(query, positive)


def _role(names: Collection[str], wanted: str | int | None, likely: Sequence[list[str]], key: str, role: str) -> str:
    if wanted is not None:
        return named(names, wanted, key)
    found = next(filter(None, ([name for name in names if plain(name) in group] for group in likely)), [])
    if len(found) > 1:
        raise BadRecord(f"the {role} could be in any of {listed(found)}", f"Name one in {key}.", DataSettingNeeded)
    if not found:
        raise BadRecord(f"no field for the {role} (it has {listed(names)})", NAME_THE_PAIRS, DataSettingNeeded)
    return found[0]


def _texts(value: Any, name: str) -> list[str]:
    """One text or a list, without the empty ones. An object has a `text`, and perhaps a `title`."""
    if isinstance(value, str) and _WRITTEN_LIST.fullmatch(value):
        value = _list_in_cell(value, name)
    texts = []
    for one in value if isinstance(value, list) else [value]:
        if isinstance(one, dict) and isinstance(one.get("text"), str):
            one = f"{one.get('title') or ''} {one['text']}".strip()
        if one is not None:
            texts.append(document_in({name: one}, name).replace(WORD_BREAK, " "))
    return [text for text in texts if text.strip()]


def _list_in_cell(cell: str, name: str) -> Any:
    """A table holds a list as JSON or, if pandas wrote it, as Python prints it."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy prints no commas, and Python would join its texts into one.
    no_commas = BadRecord(f"{name[:30]!r} looks like a list without commas", "Write it as JSON, or use Parquet.")
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        items = getattr(ast.parse(cell, mode="eval").body, "elts", [])
        if len(items) == 1 and re.search(r"""["']\s+["']""", cell):
            raise no_commas
        return ast.literal_eval(cell)
    if re.search(r"\}\s+\{", cell):
        raise no_commas
    return cell
