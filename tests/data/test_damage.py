"""However a file is damaged, its reader yields records or raises a UserError."""

import gzip
import json
import os
from contextlib import suppress

import pytest
from hypothesis import given, settings, strategies

from pretrain import UserError
from pretrain.data.readers import format_of
from pretrain.data.readers.base import Reading, ReadOptions
from pretrain.storage.compression import bz2, lzma, zstd
from tests.support.corpora import EXAMPLE_FILES, TEXT_FILES, documents, make_pairs, records, write_file

TEXTS = ['Café, "au lait".\nban bat', "中文的句子。", "The end"]
FILES = {name: write(TEXTS) for name, write in TEXT_FILES.items()}
FILES |= {name: write(make_pairs(3)) for name, write in EXAMPLE_FILES.items()}
FILES["mix_tokens.json"] = json.dumps([{"tokens": ["ban", "bat"]}, {"tokens": ["."]}]).encode()
FILES["a.txt.gz"] = gzip.compress(FILES["a.txt"], mtime=0)
FILES |= {f"a.txt.{suffix}": m.compress(FILES["a.txt"]) for suffix, m in {"bz2": bz2, "xz": lzma, "zst": zstd}.items()}
# These have no end marker: truncated between two records, they are valid files with fewer records.
OPEN_ENDED = {"a.txt", "a.jsonl", "a.csv", "a.tsv", "a.tfrecord", "part-0", "epoch_0.json", "dataset.pt", "old.pt"}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=int(os.environ.get("DAMAGES", "60")))


def read(path, content):
    write_file(path, content)
    return records(path) if format_of(Reading(path, ReadOptions())).records else documents(path)


@pytest.mark.parametrize("name", FILES)
@seeded
@given(rng=strategies.randoms(use_true_random=True))
def test_a_mutated_file_is_read_or_refused(module_workspace, name, rng):
    content = bytearray(FILES[name])
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(len(content)), rng.choice([1, 1, 1, 4])
        noise = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), bytes([content[at] ^ 1]) * size])
        content[at : at + rng.choice([size, size, size, 0, 2 * size])] = noise
    path = module_workspace.folder / name
    try:
        read(path, bytes(content))
    except UserError as error:
        assert str(path) in error.problem
        assert error.problem.isprintable()


@pytest.mark.parametrize("name", FILES)
@seeded
@given(data=strategies.data())
def test_a_truncated_file_is_refused_wherever_its_format_shows_it(module_workspace, name, data):
    path, content = module_workspace.folder / name, FILES[name]
    complete = read(path, content)
    shortest = 9 if name == "part-0" else 1  # with no ending, only its magic bytes show its format
    with suppress(UserError):
        part = read(path, content[: data.draw(strategies.integers(shortest, len(content.rstrip()) - 1))])
        assert name in OPEN_ENDED or not part
        if name in ("a.txt", "a.csv", "a.tsv"):  # nor does their last record have one
            assert "\n".join(complete).startswith("\n".join(part))
        else:
            assert part == complete[: len(part)]
