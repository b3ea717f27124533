"""Stores in which every token is unique, so that a test can tell where each one went; and files of every format."""

import csv
import io
import json
import pickle
import struct

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
from tensorboard.summary.writer.record_writer import RecordWriter

from pretrain.data.readers import format_of, read_passages
from pretrain.data.readers.base import Reading, ReadOptions
from pretrain.data.readers.examples import Conventions
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.shard import SENTENCE_ENDS, TOKENS, Shard, ShardWriter
from pretrain.tokenization.tokenizer import Vocabulary
from tests.support.workspace import PIECES

FIRST_ORDINARY = 5


def numbered_corpus(folder, lengths, shards=1, sentence=4):
    paths, first = [], FIRST_ORDINARY
    for number, group in enumerate(np.array_split(lengths, shards)):
        paths.append(folder / str(number))
        with ShardWriter(paths[-1], {TOKENS: np.uint32, SENTENCE_ENDS: np.int64}) as writer:
            for length in group:
                ends = writer.num_tokens + np.array([*range(sentence, length, sentence), length])
                writer.extend(SENTENCE_ENDS, ends, [len(ends)])
                writer.extend(TOKENS, np.arange(first, first + length), [length])
                first += length
    return Corpus.of([Shard(path) for path in paths])


def vocabulary_of(size):
    is_special = np.arange(size) < FIRST_ORDINARY
    return Vocabulary(size=size, cls_id=2, sep_id=3, mask_id=4, pad_id=0, is_special=is_special, fingerprint="")


def documents_of(corpus):
    return [corpus.tokens(*corpus.document(index)).tolist() for index in range(corpus.num_documents)]


def documents(path, **options):
    passages = read_passages(Reading(path, ReadOptions(**options)))
    return "".join(passage.text + "\1" * passage.ends_document for passage in passages).split("\1")[:-1]


def records(path, objective="bert", pieces=PIECES, **options):
    """As lists: the ids, the masked positions, their ids, the start of segment 1 and the label."""
    ids = {piece: index for index, piece in enumerate(pieces)}
    roles = [ids[name] for name in ("[CLS]", "[SEP]", "[MASK]", "[PAD]")]
    vocabulary = Vocabulary(len(ids), *roles, is_special=np.zeros(len(ids), bool), fingerprint="")
    reading = Reading(path, ReadOptions(**options))
    found = format_of(reading).records(reading, Conventions(vocabulary, ids, ids["[UNK]"], objective))
    return [[field.tolist() if isinstance(field, np.ndarray) else field for field in record[:5]] for record in found]


def _written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def table_text(texts, delimiter=",", header=("id", "text")):
    csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(texts)])
    return file.getvalue()


def _table(texts):
    return pyarrow.table({"id": range(len(texts)), "text": texts})


def _arrow(new_writer, texts):
    def write(file):
        with new_writer(file, _table(texts).schema) as writer:
            writer.write_table(_table(texts), max_chunksize=2)

    return _written(write)


def _objects(texts):
    return [{"id": number, "text": text} for number, text in enumerate(texts)]


TEXT_FILES = {
    "a.txt": lambda texts: ("\n\n".join(texts) + "\n").encode(),
    "a.jsonl": lambda texts: "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in _objects(texts)).encode(),
    "a.json": lambda texts: (json.dumps(_objects(texts), indent=1, ensure_ascii=False) + "\n").encode(),
    "a.csv": lambda texts: table_text(texts).encode(),
    "a.tsv": lambda texts: table_text(texts, "\t").encode(),
    "a.parquet": lambda texts: _written(lambda file: pyarrow.parquet.write_table(_table(texts), file, 2)),
    "a.arrow": lambda texts: _arrow(pyarrow.ipc.new_stream, texts),
    "a.feather": lambda texts: _arrow(pyarrow.ipc.new_file, texts),
}


def make_pairs(count=12, seed=0):
    """Masked pairs as `records` gives them. A random replacement may be [PAD] or [SEP]."""
    rng, pairs = np.random.default_rng(seed), []
    for _ in range(count):
        a, b = (rng.integers(FIRST_ORDINARY, len(PIECES), rng.integers(2, 9)).tolist() for _ in range(2))
        ids = [2, *a, 3, *b, 3]
        positions = [1, len(ids) - 2]
        labels = [ids[position] for position in positions]
        ids[1], ids[-2] = 4, int(rng.choice([0, 3, 4, 4, 9]))
        pairs.append([ids, positions, labels, len(a) + 2, int(rng.integers(2))])
    return pairs


def _segments(ids, second):
    return [0] * second + [1] * (len(ids) - second)


def _padded_fields(pair):
    ids, positions, labels, second, label = pair
    fields = {"input_ids": ids, "input_mask": [1] * len(ids), "segment_ids": _segments(ids, second)}
    masks = {"masked_lm_positions": positions, "masked_lm_ids": labels, "masked_lm_weights": [1.0] * len(labels)}
    padded = {name: (v + [0] * 24)[:size] for part, size in [(fields, 24), (masks, 4)] for name, v in part.items()}
    return padded | {"next_sentence_labels": [label]}


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _features(pair, integer_field):
    """Protobuf's wire format, written out so as to share nothing with the reader."""

    def feature(name, values):
        if name == "masked_lm_weights":
            return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
        return _field(integer_field, _field(1, b"".join(map(_varint, values))))

    entries = (_field(1, name.encode()) + _field(2, feature(name, v)) for name, v in _padded_fields(pair).items())
    return b"".join(_field(1, entry) for entry in entries)


def _tfrecord(pairs):
    return _written(lambda file: [RecordWriter(file).write(_field(1, _features(pair, 3))) for pair in pairs])


def _ofrecord(pairs):
    payloads = [_features(pair, 4 + number % 2) for number, pair in enumerate(pairs)]
    return b"".join(struct.pack("<q", len(payload)) + payload for payload in payloads)


def _hdf5(pairs):
    def write(raw):
        rows = [_padded_fields(pair) for pair in pairs]
        with h5py.File(raw, "w") as file:
            for name in sorted(rows[0].keys() - {"masked_lm_weights"}):
                values = np.array([row[name] for row in rows], np.int32)
                file.create_dataset(name, data=values[:, 0] if "next" in name else values, compression="gzip")

    return _written(write)


def _npz(pairs):
    ids, positions, labels, seconds, next_labels = zip(*pairs, strict=True)
    lists = {"input_ids": ids, "masked_lm_positions": positions, "masked_lm_ids": labels}
    lists["segment_ids"] = list(map(_segments, ids, seconds))
    members = {name: np.array([np.array(row, np.int32) for row in rows], object) for name, rows in lists.items()}
    return _written(lambda file: np.savez_compressed(file, **members, next_sentence_labels=np.int32(next_labels)))


def _pregenerated(pairs):
    def line(ids, positions, labels, second, label):
        fields = {"tokens": [PIECES[token] for token in ids], "segment_ids": _segments(ids, second)}
        fields |= {"is_random_next": bool(label), "masked_lm_positions": positions}
        return json.dumps(fields | {"masked_lm_labels": [PIECES[token] for token in labels]}) + "\n"

    return "".join(line(*pair) for pair in pairs).encode()


def _uer(pairs, is_old):
    def record(ids, positions, labels, second, label):
        sequence = (ids + [0] * 24)[:24] if is_old else (ids, 24 - len(ids))
        return sequence, list(zip(positions, labels, strict=True)), label, [second, len(ids)]

    return b"".join(pickle.dumps(record(*pair)) for pair in pairs)


EXAMPLE_FILES = {
    "a.tfrecord": _tfrecord,
    "part-0": _ofrecord,
    "a.hdf5": _hdf5,
    "a.npz": _npz,
    "epoch_0.json": _pregenerated,
    "dataset.pt": lambda pairs: _uer(pairs, is_old=False),
    "old.pt": lambda pairs: _uer(pairs, is_old=True),
}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
