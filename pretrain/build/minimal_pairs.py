"""Reading minimal pairs: BLiMP's files, or any table with a good and a bad sentence in each record."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from pretrain.config.experiment import DataConfig
from pretrain.data.file_patterns import find_files
from pretrain.data.files import SMALL_BYTES, DataFile
from pretrain.data.readers import check_start, read_passages
from pretrain.data.readers.base import ALL_FIELDS, Passage, Reading, ReadOptions
from pretrain.data.readers.column_choice import listed, plain
from pretrain.data.readers.endings import suffix_of
from pretrain.errors import DataSettingNeeded, UserError
from pretrain.storage.cache import Cache

FLAG, KEY = "--minimal_pairs", "data.minimal_pairs"

_COLUMNS = [
    ("sentence_good", "sentence_bad"),
    ("good_sentence", "bad_sentence"),
    ("good", "bad"),
    ("grammatical", "ungrammatical"),
    ("acceptable", "unacceptable"),
    ("correct", "incorrect"),
    ("sen", "wrong_sen"),
    ("sentence good", "sentence bad"),
    ("good sentence", "bad sentence"),
]
_SET_COLUMNS = ("set", "paradigm")
_PHENOMENON_COLUMNS = ("linguistics_term", "phenomenon")
_AS_PUBLISHED = {"s-selection": "argument_structure"}
"""BLiMP's files have 13 terms, and its paper 12 phenomena."""

log = logging.getLogger(__name__)


class MinimalPair(NamedTuple):
    good: str
    bad: str
    set: str
    phenomenon: str
    place: str
    """Its file and its number there, for messages."""


def read_pairs(
    entries: list[str] | str,
    data: DataConfig,
    per_set: int | None = None,
    skip: int = 0,
    columns: Sequence[str | int] | None = None,
    key: str = FLAG,
) -> list[MinimalPair]:
    """Of each set, `per_set` pairs after the first `skip`. `data` has the cache, and the files' encoding and format."""
    cache, pairs, seen = Cache(data.cache), [], Counter[str]()
    options = ReadOptions(format=data.format, encoding=data.encoding, quoting=data.quoting)
    options = replace(options, skip_bad_records=data.skip_bad_records)
    for file, name in _set_names(find_files(entries, key, cache.folder)).items():
        reading = Reading(file.local(cache), options, str(file))
        check_start(reading)
        for pair in _pairs_in(reading, columns or _find_columns(reading, key), name):
            seen[pair.set] += 1
            if skip < seen[pair.set] and (per_set is None or seen[pair.set] <= skip + per_set):
                pairs.append(pair)
    if not pairs:
        raise UserError(f"{key}: no set has more than {skip:,} pairs.", "Skip fewer.")
    return pairs


def _set_names(files: Sequence[DataFile]) -> dict[DataFile, str]:
    """A file's name without its endings, unless another file has that too."""
    names = [PurePath(str(file)).name for file in files]
    stems = [name[: name.lower().rfind(suffix_of(name))] for name in names]
    counts = Counter(stems)
    return {file: stem if counts[stem] == 1 else str(file) for file, stem in zip(files, stems, strict=True)}


def _with_columns(reading: Reading, columns: Sequence[str | int], fields: tuple[str, ...]) -> Reading:
    options = replace(reading.options, text_column=columns[0], target_column=columns[1], fields=fields)
    return Reading(reading.path, options, reading.name)


def _find_columns(reading: Reading, key: str) -> tuple[str, str]:
    """The readers find a table's header by a column's name, so each usual name is tried on the first record."""
    remedy = "Name the columns sentence_good and sentence_bad"
    remedy += ", or give their names or numbers in `--pair_columns GOOD BAD`." if key == FLAG else "."
    problems: list[UserError] = []
    if reading.size < SMALL_BYTES:  # a broken first record is reported later, and not as a missing column
        reading = Reading(reading.path, replace(reading.options, skip_bad_records=True), reading.name)
    for good, _ in _COLUMNS:
        attempt = _with_columns(reading, (good, good), ALL_FIELDS)
        try:
            record = _first_record(attempt)
        except DataSettingNeeded as error:
            problems.append(error)
            continue
        if attempt.first_skipped and not record:
            problems.append(attempt.first_skipped)
            continue
        if not record:
            raise _without_pairs(reading)
        found = [names for names in _COLUMNS if set(names) <= set(map(plain, record))]
        if len(found) > 1:
            raise UserError(f"{reading.name}: the good sentence could be in {listed(one for one, _ in found)}.", remedy)
        if found:
            return found[0]
        raise UserError(f"{reading.name} has no column of bad sentences (it has {listed(record)}).", remedy)
    raise UserError(problems[0].problem, remedy)


def _pairs_in(reading: Reading, columns: Sequence[str | int], file_set: str) -> Iterator[MinimalPair]:
    first = _first_record(_with_columns(reading, columns, ALL_FIELDS)) or {}
    names = {plain(name): name for name in first}
    # Outside BLiMP's layout, a `uid` is more likely to name a record than a set.
    of_set = _first_among(names, ["uid"] if "linguistics_term" in names else _SET_COLUMNS)
    of_phenomenon = _first_among(names, _PHENOMENON_COLUMNS)
    reading = _with_columns(reading, columns, tuple(filter(None, [of_set, of_phenomenon])))
    number, good = 0, ""
    for passage in read_passages(reading):
        good += passage.text
        if not passage.ends_document:
            continue
        number += 1
        # A space in front of a sentence would give its first word another token in a byte-level vocabulary.
        sentences, good = (good.strip(), (passage.target or "").strip()), ""
        if not all(sentences):
            raise reading.error(f"pair {number:,}", "a sentence is empty", "Fix or remove that pair.")
        name, term = _name_in(passage, of_set) or file_set, _name_in(passage, of_phenomenon)
        yield MinimalPair(*sentences, name, _AS_PUBLISHED.get(term, term), f"{reading.name}, pair {number:,}")
    if not number:
        raise reading.first_skipped or _without_pairs(reading)
    if reading.first_skipped:
        log.warning("Skipped %d bad records. The first: %s", reading.skipped, reading.first_skipped.problem)


def _without_pairs(reading: Reading) -> UserError:
    return UserError(f"{reading.name} has no pairs.", "Leave it out.")


def _first_record(reading: Reading) -> Mapping[str, Any] | None:
    return next((passage.fields for passage in read_passages(reading) if passage.ends_document), None)


def _first_among(spellings: Mapping[str, str], wanted: Sequence[str]) -> str:
    return next((spellings[name] for name in wanted if name in spellings), "")


def _name_in(passage: Passage, column: str) -> str:
    value = (passage.fields or {}).get(column)
    return "" if value is None else str(value).strip()
