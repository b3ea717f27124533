"""The file of predictions: JSON Lines that appear whole, and replace nothing but earlier predictions."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.data.readers import known_suffixes
from pretrain.errors import UserError
from pretrain.metrics.json_values import with_nulls
from pretrain.storage import compression, remote
from pretrain.storage.atomic import atomic, publish, writing
from pretrain.storage.text import open_bytes

_FORMAT = {"predictions_format": 1}
"""The last key of each line. It also tells a file of predictions from one of data."""
_LINE_END = json.dumps(_FORMAT).removeprefix("{").encode()
_LONGEST_LINE = 1 << 28
_ENDINGS = {".jsonl", ".ndjson", ".json", ".txt"}
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
"""Some readers end a line at the first three, and UTF-8 cannot hold the others."""
_NEW_NAME = "Name a new file in --output, such as predictions.jsonl."


def numbers(values: np.ndarray) -> Any:
    """As Python's floats, with no more digits than float32 has."""
    return values.astype(np.float32).astype(str).astype(float).tolist()


def as_line(prediction: Mapping[str, Any]) -> str:
    entry = {**prediction, **_FORMAT}
    try:
        text = json.dumps(entry, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        text = json.dumps(with_nulls(entry), ensure_ascii=False, default=str)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def checked_destination(output: str, data: str) -> Path:
    """The file to write, which is the target if `output` is a link."""
    if remote.is_url(output):
        raise UserError("--output is a URL.", "Name a file on a disk, and upload it afterwards.")
    path = Path(output).expanduser()
    with writing(output):
        source = Path(data).expanduser()
        if path.exists() and os.path.exists(source) and path.samefile(source):  # noqa: PTH110  a URL may be too long
            raise UserError(f"--output: {output} is the input.", _NEW_NAME)
        if output.endswith("/") or (path.exists() and not path.is_file()):
            raise UserError(f"--output: {output} is a folder, or not a regular file.", _NEW_NAME)
        if path.suffix.lower() in {*known_suffixes(), *compression.SUFFIXES, ".xlsx"} - _ENDINGS:
            raise UserError(f"--output ends in {path.suffix}, but predictions are plain JSON Lines.", _NEW_NAME)
        _refuse_other_content(path)
    return path.resolve()


def _refuse_other_content(path: Path) -> None:
    if not path.exists():
        return
    with open_bytes(path) as file:
        if not all(line.rstrip().endswith(_LINE_END) for line in iter(lambda: file.readline(_LONGEST_LINE), b"")):
            problem = f"--output: {path} exists, and holds something other than this version's predictions."
            raise UserError(problem, _NEW_NAME)


@contextmanager
def writing_lines(path: Path) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yields a function that appends lines. The file appears when the block has succeeded."""

    def publish_if_free(draft: Path, path: Path) -> None:
        _refuse_other_content(path)  # one may have been put there meanwhile
        publish(draft, path)

    def append(lines: Iterable[str]) -> None:
        with writing(path):
            file.writelines(lines)

    with atomic(path, publish_if_free) as draft:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            yield append
