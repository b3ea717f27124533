"""From the labels of a corpus to a model's classes. Labels with two readings are refused, unless they are listed."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set

from pretrain.data.readers.base import MAX_CLASSES
from pretrain.data.readers.columns import listed
from pretrain.data.store.labels import Labels
from pretrain.errors import DataSettingNeeded, UserError

OR_LIST_THEM = "or list all the classes in data.class_names."

_INTEGER = re.compile(r"(?:LABEL_)?([-+]?[0-9]{1,18})")  # transformers calls a class without a name LABEL_0
# What pandas, R, databases and spreadsheets write for a missing value.
_NO_VALUE = re.compile(r"NaN|nan|NAN|NA|N/A|n/a|<NA>|NULL|null|\\N|#N/?A|#NAME\?|#(VALUE|REF|DIV/0|NUM|NULL)!")
_BETWEEN_LABELS = re.compile(r"\s*[,;|]\s*")
# The brackets must match, since (0, 10] is an interval.
_WRITTEN_LIST = re.compile(r"(?=.*(,|\d\.? \d|' '))(\[.*\]|\(.*\)|\{.*\})")


def value_of(name: str) -> str:
    """The same for all the spellings of an integer, and of a truth value."""
    if number := _INTEGER.fullmatch(name):
        return str(int(number[1]))
    return name.lower() if name.lower() in ("true", "false") else name


def folded(name: str) -> str:
    """The same for names that differ only in case, width, spacing or a period after the last word."""
    plain = value_of(unicodedata.normalize("NFKC", name)).casefold()
    return re.sub(r"(?<=\w)\.$", "", re.sub(r"[\s_]+", " ", plain))


def are_numbers(classes: Iterable[str]) -> bool:
    return all(map(_INTEGER.fullmatch, classes))


def find_classes(labels: Labels) -> list[str]:
    """In the order of their ids: as the files number them, or else integers by value and names alphabetically."""
    if labels.declared:
        return list(labels.declared)
    names = [min(group, key=lambda name: (len(name), name)) for group in _grouped(labels.found, value_of)]
    if len(names) > MAX_CLASSES:
        problem = f"{labels.source} has {len(names):,} different labels, and a classifier takes up to {MAX_CLASSES:,}."
        raise DataSettingNeeded(problem, "Check data.label_column.")
    return sorted(names, key=lambda name: int(value_of(name))) if are_numbers(names) else sorted(names)


def refuse_unclear(classes: Sequence[str], source: str, are_tags: bool) -> None:
    """Labels that may be classes of their own, but more likely stand for none, for another or for several."""

    def refuse(names: Sequence[str], problem: str, remedy: str) -> None:
        if names:
            raise DataSettingNeeded(f"{source} has the label {listed(names)}{problem}.", f"{remedy}, {OR_LIST_THEM}")

    known, remove = set(classes), "Fix or remove those records"
    refuse(list(filter(_NO_VALUE.fullmatch, classes)), ", which often means none", remove)
    refuse(["-1"] if {"-1", "0"} <= known else [], " beside '0', where it often means none", remove)
    # A tag such as Case=Nom|Number=Sing is one class.
    several = [name for name in classes if not are_tags and joins_labels(name, known)]
    refuse(several, ", which lists several classes", "Set objective.name: multilabel to predict them all")
    words = [name for name in classes if not _INTEGER.fullmatch(name)]
    refuse(words if 2 * len(words) < len(classes) else [], " among numbers", remove)
    for twins in (group for group in _grouped(classes, folded) if len(group) > 1):
        refuse(twins, ", which may be one class or several", "Spell each class in one way")


def refuse_constant(count: int, labels: Labels) -> None:
    if count == 1:
        raise DataSettingNeeded(
            f"{labels.source} has only one label, {listed([min(labels.found)])}, so there is nothing to learn.",
            "Add records with other labels, or check data.label_column.",
        )


def match_labels(labels: Labels, classes: Sequence[str], numbering: Sequence[str], is_listed: bool) -> dict[str, int]:
    """The id of each label. `numbering` has the classes that integers stand for, where those are known.

    With `is_listed`, it is the user's, and also takes the place of names in the files that are no classes.
    """
    key = folded if numbering else value_of
    ids = {name: number for number, name in enumerate(classes)}
    by_key = {key(group[0]): ids[group[0]] for group in _grouped(classes, key) if len(group) == 1}

    def by_name(name: str) -> int | None:
        return ids.get(name, by_key.get(key(name)))

    def by_number(number: int) -> int | None:
        return by_name(numbering[number]) if 0 <= number < len(numbering) else None

    found = {name: by_name(name) for name in labels.found}
    if None in (found.get(name, 0) for name in labels.declared) and (is_listed or are_numbers(classes)):
        numbers = {name: labels.declared[name] for name in labels.found if name in labels.declared}
        found |= {name: by_number(n) if is_listed else by_name(str(n)) for name, n in numbers.items()}
    elif not any(map(_INTEGER.fullmatch, numbering or classes)):
        plain = [name for name in labels.found if name not in labels.declared and _INTEGER.fullmatch(name)]
        found |= {name: by_number(int(value_of(name))) for name in plain}
    if unseen := sorted(name for name, number in found.items() if number is None):
        raise UserError(
            f"{labels.source} has labels that are not among the model's classes: {listed(unseen)}.",
            f"The classes are {listed(classes)}{' and more' * (len(classes) > 10)}. Fix those labels. "
            "If the file numbers its classes, data.class_names can name them in that order.",
        )
    return {name: number for name, number in found.items() if number is not None}


def joins_labels(name: str, known: Set[str]) -> bool:
    """Whether it is a list written as text, or is made of other labels."""
    parts = _BETWEEN_LABELS.split(name)
    return bool(_WRITTEN_LIST.fullmatch(name)) or (len(parts) > 1 and set(parts) <= known)


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> Iterable[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups.values()
