"""Files that could be half-read, or read from the wrong column, without anyone noticing."""

import bz2
import lzma

import pytest

import pretrain
from pretrain import UserError
from pretrain.data.readers import read_passages
from pretrain.data.readers.base import Reading, ReadOptions


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [passage.text for passage in read_passages(Reading(path, ReadOptions(**options)))]


@pytest.mark.parametrize("module", [bz2, lzma])
def test_damage_to_a_later_stream_is_not_taken_for_the_end(tmp_path, module):
    first, second = (module.compress(line * 50) for line in (b"one\n", b"two\n"))
    assert len(read(tmp_path / "a.txt", first + second)) == 100
    with pytest.raises(UserError, match="corrupt"):
        read(tmp_path / "a.txt", first + b"?" + second[1:])


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", ",text,type\n0,one doc,news\n1,two docs,review\n", {}),
        ("a.csv", "Doc ID,Text,Type\n0,one doc,Article\n1,two docs,Review\n", {}),
        ("a.csv", "text,tags\none doc,film|review|2020\ntwo docs,a\n", {}),
        ("a.csv", "Export of May\nid,tweet\n1,one doc\n2,two docs\n", {}),
        ("a.csv", "Abstract\nID,Review Text\n1,one doc\n2,two docs\n", {}),
        ("a.csv", "text,comment\none doc,a\ntwo docs,b\n".encode("utf-8-sig"), {"encoding": "cp1252"}),
        ("a.txt", "id\ttext\n1\tone doc\n2\ttwo docs\n".encode("utf-16"), {"text_column": "text"}),
        ("a.json", '{"comment": "of May", "data": [{"text": "one doc"}, {"text": "two docs"}]}', {}),
        ("a.tsv", "pos\tone doc\nneg\ttwo docs\n", {"needs_column": "label"}),
        ("a.csv", "source,text,summary\nwiki,one doc,a\nwiki,two docs,b\n", {"needs_column": "target"}),
    ],
)
def test_the_right_column_is_read_completely(tmp_path, name, content, options):
    assert read(tmp_path / name, content, **options) == ["one doc", "two docs"]


def test_dialogue_over_several_rows_of_a_tsv_stays_several_rows(tmp_path):
    rows = ['"It was late.', "We left.", 'That is all."']
    assert read(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{row}\n" for row in rows)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"name": "my corpus", "data": ["one doc"]}', "could be in any of"),
        ("a.jsonl", '{"title": "A title", "story": ""}\n', "could be in any of"),
        ("a.csv", "id,text\n1,one\n2,tw\0\0", "zero byte"),
    ],
)
def test_what_may_not_be_the_text_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_an_empty_part_among_others_is_only_reported(workspace, capsys):
    (workspace.folder / "part-00001.jsonl").touch()
    assert pretrain.prepare(workspace.experiment(data__train=f"{workspace.folder}/*.jsonl")).records == 60
    assert "hold no text" in capsys.readouterr().err
