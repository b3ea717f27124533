"""The table of file formats, and the rule that picks one for a file. A new format is one module and one row."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pretrain.data.readers import (
    arrow,
    conll,
    delimited,
    fasta,
    gluon,
    hdf5,
    json_document,
    json_lines,
    mds,
    megatron,
    plain_text,
    pregenerated,
    protobuf,
    uer,
    wikiextractor,
    word_pieces,
)
from pretrain.data.readers.base import Passage, Reading
from pretrain.data.readers.endings import AUTHORED, suffix_of
from pretrain.data.readers.examples import Conventions, Record
from pretrain.data.readers.totals import without_totals
from pretrain.errors import UserError, look_up
from pretrain.storage import compression

_UNSUPPORTED = ".7z .doc .docx .epub .htm .html .odt .pdf .rar .rtf .tar .tgz .xls .xlsx .xml .zip".split()
_MARKUP = re.compile(r"(?i)\s*(<\?xml |<mediawiki |WARC/1\.\d\n)")


@dataclass(frozen=True)
class Format:
    name: str
    """As a run's summary shows it."""
    suffixes: str
    """The file endings, with spaces between them."""
    recognizes: Callable[[Reading], object]
    """Tests the start of a file whose ending is unknown, or belongs to several formats."""
    passages: Callable[[Reading], Iterator[Passage]] | None = None
    records: Callable[[Reading, Conventions], Iterator[Record]] | None = None
    """Instead of `passages`, for a format that is tokenized already."""
    is_wrapped: bool = True
    """Whether those records are examples with special tokens, rather than documents."""
    is_binary: bool = False


def _binary(name: str, suffixes: str, magic: bytes | Callable[[bytes], bool], **reader: Any) -> Format:
    matches = re.compile(magic).match if isinstance(magic, bytes) else magic
    return Format(name, suffixes, lambda reading: matches(reading.magic), is_binary=True, **reader)


# The keys are the values of data.format. Formats are tested in this order, and the last candidate needs no test.
READERS = {
    "tfrecord": _binary("TFRecord", ".tfrecord .tfrecords", protobuf.is_tfrecord, records=protobuf.read_tfrecord),
    "ofrecord": _binary("OFRecord", ".ofrecord", protobuf.OFRECORD_MAGIC, records=protobuf.read_ofrecord),
    "uer": _binary("UER", ".pt", rb"\x80[\x02-\x05]", records=uer.read),
    "gluon": _binary("GluonNLP", ".npz", rb"PK\x03\x04", records=gluon.read),
    "hdf5": _binary("HDF5", ".hdf5 .h5", rb"\x89HDF", records=hdf5.read),
    "parquet": _binary("Parquet", ".parquet", rb"PAR1\x15", passages=arrow.read_parquet),
    "arrow": _binary("Arrow", ".arrow .feather", rb"ARROW1\0|\xff{4}", passages=arrow.read_arrow),
    "mds": Format("MDS", ".mds", lambda _: False, mds.read_text, is_binary=True),
    "megatron": Format(
        "Megatron", ".bin", megatron.recognizes, records=megatron.read, is_wrapped=False, is_binary=True
    ),
    "pregenerated": Format("pregenerated examples", ".json", pregenerated.recognizes, records=pregenerated.read),
    "word_pieces": Format("word pieces", ".json", word_pieces.recognizes, records=word_pieces.read, is_wrapped=False),
    "jsonl": Format("JSON Lines", ".jsonl .ndjson .json .txt .text", json_lines.recognizes, json_lines.read),
    "json": Format("JSON", ".json", json_document.recognizes, json_document.read),
    "wikiextractor": Format("WikiExtractor's articles", ".txt .text", wikiextractor.recognizes, wikiextractor.read),
    "fasta": Format("FASTA", ".fasta .fa .faa .fna .txt .text", fasta.recognizes, fasta.read),
    "conll": Format("CoNLL", ".conll .conllu .bio .iob .tsv .txt .text", conll.recognizes, conll.read),
    "csv": Format("CSV or TSV", ".csv .tsv .txt .text", delimited.recognizes, delimited.read),
    "text": Format("plain text", ".txt .text", lambda _: True, plain_text.read),
}
_MDS_IDS = replace(READERS["mds"], passages=None, records=mds.read_ids, is_wrapped=False)
_BY_ENDING = [row for key, row in READERS.items() if key != "megatron"]
"""A `.bin` without an index beside it may be in any format."""


def known_suffixes() -> list[str]:
    return sorted({suffix for row in _BY_ENDING for suffix in row.suffixes.split()})


def candidates(name: str, setting: str | None) -> list[Format]:
    """The formats that a file's ending and `data.format` allow. Empty if neither says anything."""
    suffix = suffix_of(name)
    named = [row for row in _BY_ENDING if suffix in row.suffixes.split()]
    chosen = look_up(READERS, setting, "data.format") if setting else None
    return [chosen] if chosen and len(named) != 1 else named


def format_of(reading: Reading) -> Format:
    """An ending that belongs to one format decides. Otherwise `data.format` does, or else the start of the file."""
    named, suffix = candidates(reading.path.name, reading.options.format), suffix_of(reading.path.name)
    if megatron.recognizes(reading):
        return READERS["megatron"]
    if named == [READERS["mds"]]:
        return _MDS_IDS if mds.holds_ids(reading) else READERS["mds"]
    if not named and suffix in AUTHORED and plain_text.is_authored(reading):
        return READERS["text"]
    if not named and suffix == ".xml" and wikiextractor.recognizes(reading):
        return READERS["wikiextractor"]
    if not named and suffix in _UNSUPPORTED:
        remedy = f"Unpack or convert it. The known endings are {', '.join(known_suffixes())}."
        raise UserError(f"{reading.name} is in no known format.", remedy)
    *others, last = named or _BY_ENDING
    found = next((row for row in others if row.recognizes(reading)), last)
    may_be_json = found is READERS["jsonl"] or (found is READERS["text"] and not reading.options.format)
    if may_be_json and json_document.is_certain(reading):
        return READERS["json"]
    if not named and not found.is_binary and _MARKUP.match(reading.head):
        remedy = "Extract its text first: for a Wikipedia dump, with WikiExtractor."
        raise reading.error("line 1", "XML or a web archive, whose markup is not text", remedy)
    if not named and not found.is_binary and re.match(r"(?i)\s*<(!doctype html|html)", reading.head):
        remedy = "If it lists a server's folder, name the files with a glob, as in FOLDER/*.txt."
        raise reading.error("line 1", "a web page, not a corpus", remedy)
    return found


def check_start(reading: Reading) -> None:
    """Refuse a file whose start shows a wrong format, a wrong encoding or a decompression bomb."""
    if megatron.recognizes(reading):
        megatron.check_start(reading)
    elif reading.path.suffix != ".mds":  # these two have no magic bytes, and may begin with those of gzip
        with reading.stored_bytes() as raw:
            compression.check_start(raw, reading.name)
    if not format_of(reading).is_binary:
        _ = reading.head


def read_passages(reading: Reading, found: Format | None = None) -> Iterator[Passage]:
    """The text of a file in any format. Labels are normalized to NFC, and the text is left to the tokenizer."""
    found = found or format_of(reading)
    if not found.passages:
        raise UserError(
            f"{reading.name} is tokenized already ({found.name}), and does not name its vocabulary.",
            "Set tokenizer.name to the vocabulary that it was made with.",
        )
    passages = found.passages(reading)
    if reading.options.has_one_label:
        passages = without_totals(reading, passages)
    for passage in passages:
        yield passage._replace(label=unicodedata.normalize("NFC", passage.label)) if passage.label else passage
