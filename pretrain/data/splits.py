"""Telling the training, validation and test files of a data set apart, by the words that `datasets` knows."""

import re
from collections import defaultdict

from pretrain.data.files import DataFile
from pretrain.data.folder_contents import narrowed
from pretrain.data.own_folders import Folder, folder_listing
from pretrain.data.readers import known_suffixes
from pretrain.data.readers.endings import AUTHORED, LANGUAGE_CODES, suffix_of

_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id|idation)?|dev)"
    r"|(?P<test>test(?:ing|[ab])?|eval(?:uation)?))(?![a-z])"
)
_GLUE_SOURCES = re.compile(r"original|msr_paraphrase_(train|test)\.txt|dev_ids\.tsv|diagnostic(-full)?\.tsv")
_NEVER_SPLIT = AUTHORED - LANGUAGE_CODES
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?|[\W\d_]")


def of_split(files: list[DataFile], depth: int, key: str, listing: list[DataFile] | None = None) -> list[DataFile]:
    """For data.eval the validation split, or else the test split. For any other key, all but those.

    Only names after the first `depth` parts of a path count. `listing` has the data's metadata too.
    """
    if not _SPLIT.search("/".join([part for file in files for part in file.parts[depth:]]).lower()):
        return files
    contents = folder_listing(listing or files)
    files = narrowed(files, _without_glue_sources(files, depth), key, "the files that GLUE's tables were made from")
    # A project has train.py and test.py.
    data = [file for file in files if suffix_of(file.parts[-1]) not in _NEVER_SPLIT]
    names: dict[Folder, set[str]] = defaultdict(set)
    for file in data:
        for at in range(depth, len(file.parts)):
            names[file.parts[:at]].add(file.parts[at])
    splits = {
        folder: _splits(found, "dataset_dict.json" in contents(folder))
        for folder, found in names.items()
        if len(found) > 1
    }
    chosen, left_out = [], set()
    for file in data:
        places = (at for at in range(depth, len(file.parts)) if file.parts[at] in splits.get(file.parts[:at], ()))
        if (place := next(places, None)) is not None:
            beside = splits[file.parts[:place]]
            split, wanted = beside[file.parts[place]], "validation" if "validation" in beside.values() else "test"
            chosen += [file] if split == wanted else []
            left_out |= {file} if split != "train" else set()
    if key == "data.eval":
        return narrowed(files, chosen or files, key, "the files of other splits")
    if files and len(left_out) == len(files):  # such as `dev` and `test`, which the user has chosen to train on
        return files
    return narrowed(files, [file for file in files if file not in left_out], key, "validation and test files")


def _without_glue_sources(files: list[DataFile], depth: int) -> list[DataFile]:
    """Beside their tables, GLUE's folders have the same records in other layouts, those of the test set included."""
    trains, devs = (
        {file.parts[:-1] for file in files if file.parts[-1] in names}
        for names in (["train.tsv"], ["dev.tsv", "dev_matched.tsv"])
    )
    folders = trains & devs

    def is_source(parts: Folder) -> bool:
        return any(parts[:at] in folders and _GLUE_SOURCES.fullmatch(parts[at]) for at in range(depth, len(parts)))

    return [file for file in files if not is_source(file.parts)] if folders else files


def _splits(names: set[str], is_dataset_dict: bool) -> dict[str, str]:
    """The split of each name in one folder that has one. Empty unless the names show a data set's splits."""
    splits, by_rest = {}, defaultdict(set)
    endings = known_suffixes()
    for name in names:
        suffix = suffix_of(name)
        stem = name.lower().rpartition(suffix)[0] if suffix in endings else name.lower()
        if found := _SPLIT.search(stem):
            splits[name] = str(found.lastgroup)
            by_rest[_SHARD.sub("", stem[: found.start()] + stem[found.end() :])].add(splits[name])
    if is_dataset_dict and "train" in splits.values():
        return dict.fromkeys(names, "test") | splits
    # Among other articles, `driving-test.txt` and `train-robbery.txt` are no splits.
    is_shown = len(splits) == len(names) or "" in by_rest or any(len(kinds) > 1 for kinds in by_rest.values())
    return splits if is_shown and len(set(splits.values())) > 1 else {}
