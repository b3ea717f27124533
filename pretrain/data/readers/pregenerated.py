"""`epoch_N.json` of pytorch-pretrained-BERT: one masked sentence pair per line, in word pieces."""

import re
from collections.abc import Iterator

from pretrain.data.readers import json_lines
from pretrain.data.readers.base import BadRecord, Reading
from pretrain.data.readers.examples import Conventions, Record

_FIELDS = ("tokens", "segment_ids", "masked_lm_positions", "masked_lm_labels", "is_random_next")


def recognizes(reading: Reading) -> bool:
    return bool(re.match(r'\s*(?=\{).*?[{,] *"masked_lm_labels" *:', reading.head))


def read(reading: Reading, conventions: Conventions) -> Iterator[Record]:
    def convert(line: str) -> Record:
        fields = json_lines.parse(line)
        if missing := [name for name in _FIELDS if not isinstance(fields, dict) or fields.get(name) is None]:
            raise BadRecord(f"no {', '.join(missing)}")
        tokens, segments, positions, labels, is_random = (fields[name] for name in _FIELDS)
        return conventions.pair(conventions.ids_of(tokens), segments, positions, conventions.ids_of(labels), is_random)

    return reading.each("line", json_lines.numbered_lines(reading), convert)
