"""Every record of a file comes out, in order, whether or not it has a label."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from pretrain import UserError
from pretrain.data.readers.base import ReadOptions
from pretrain.prediction.output import as_line, checked_destination, writing_lines
from pretrain.prediction.records import RecordFile, one_file
from pretrain.storage.cache import Cache


def read(path, content=None, kind="class", id_column=None, **options):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    options = ReadOptions(needs_column="label", label_kind=kind, **options)
    cache = Cache(path.parent / "cache")
    return list(RecordFile(one_file(str(path), cache), options, cache, id_column, ["O", "B-PER", "."]))


def texts(records):
    assert [record.key["index"] for record in records] == list(range(len(records)))
    return [(record.text, record.second) if record.second else record.text for record in records]


PAIR = ("A man sings.", "He is singing.")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("lines.txt", "Hello, you\n\nsame\r\nsame\nTotal", ["Hello, you", "", "same", "same", "Total"]),
        ("lines", "one, two\nthree, four\n", ["one, two", "three, four"]),
        ("table.txt", "id,text\n7,a b\n", ["a b"]),
        ("uer.txt", "1\ta b\n0\tc d\n", ["a b", "c d"]),
        ("totals.csv", "text,label\na b,1\n,0\n,\nc d,NA\nTotal,1000\n", ["a b", "", "", "c d", "Total"]),
        ("column.csv", 'text\na b\n""\nc\n', ["a b", "", "c"]),
        ("category.csv", "complaint,category\nit is broken,card issue\n", ["it is broken"]),
        ("cola.tsv", 'index\tsentence\n0\t"So," he said.\n', ['"So," he said.']),
        ("mrpc.tsv", "index\t#1 ID\t#2 ID\t#1 String\t#2 String\n0\t5\t6\t{}\t{}\n".format(*PAIR), [PAIR]),
        ("qnli.tsv", "index\tquestion\tsentence\n0\t{}\t{}\n".format(*PAIR), [PAIR]),
        ("qqp.tsv", "id\tquestion1\tquestion2\n0\t{}\t{}\n".format(*PAIR), [PAIR]),
        ("stsb.csv", "{},{},4.5\n".format(*PAIR) * 2, [PAIR, PAIR]),
        ("some.jsonl", '{"text": "a"}\n{"text": "", "label": -1}\n{"text": "b", "label": [1, 2]}\n', ["a", "", "b"]),
        ("array.json", '["a", "", "a"]', ["a", "", "a"]),
        ("long.jsonl", json.dumps({"text": "word " * 30_000 + "end"}) + "\n", ["word " * 30_000 + "end"]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_no_record_is_lost(tmp_path, name, content, expected):
    assert texts(read(tmp_path / name, content)) == expected


def test_rows_without_a_class_in_a_class_label_are_kept_with_their_ids(tmp_path):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}
    table = pyarrow.table({"sentence": ["a b", "c d"], "label": [-1, -1], "idx": [8, 9]})
    pyarrow.parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(features)}), tmp_path / "test.parquet"
    )
    records = read(tmp_path / "test.parquet")
    assert [(record.key["id"], record.text) for record in records] == [(8, "a b"), (9, "c d")]


def test_a_bad_record_is_refused_or_keeps_its_place(tmp_path):
    path, content = tmp_path / "a.jsonl", '{"text": "a"}\n{broken\n{"text": "b"}\n{"id": "x", "text": null}\n'
    with pytest.raises(UserError, match="line 2: not valid JSON"):
        read(path, content)
    records = read(path, skip_bad_records=True)
    assert texts(records) == ["a", "", "b", ""]
    assert [record.error and record.error[:6] for record in records] == [None, "line 2", None, "line 4"]
    assert records[3].key == {"index": 3, "id": "x"}
    with pytest.raises(UserError, match="line 1: no field 'body'"):
        read(path, skip_bad_records=True, text_column="body")


def test_labels_after_the_text_of_a_table_without_a_header_are_not_read_as_the_text(tmp_path):
    path, content = tmp_path / "a.tsv", "很好看。\t1\n不好看。\t0\n"
    with pytest.raises(UserError, match="may hold the labels"):
        read(path, content)
    assert texts(read(path, text_column=1)) == ["很好看。", "不好看。"]


def test_the_id_column_can_be_named(tmp_path):
    path, content = tmp_path / "a.csv", "Ticket,id,text\n007,1,a b\n"
    assert read(path, content, id_column="ticket")[0].key == {"index": 0, "id": "007"}
    with pytest.raises(UserError, match="line 2: no field 'case'"):
        read(path, id_column="case")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("tagged.txt", "Ann B-PER\nsang O\n", [["Ann", "sang"]]),
        ("words.txt", "Labels\nsang\n\nBo\n", [["Labels", "sang"], ["Bo"]]),
        ("words.conll", "Ann\nsang\n", [["Ann", "sang"]]),
        ("parts.txt", "-DOCSTART- -X-\n\nAnn NNP\nsang VBD\n", [["Ann", "sang"]]),
        ("lists.jsonl", '{"tokens": ["New York", "."]}\n{"tokens": []}\n', [["New York", "."], []]),
        ("split.tsv", "text\ttags\nAnn sang.\tB-PER O\n", [["Ann", "sang."]]),
        ("raw.txt", "Ann sang.\n\nBo did not.\n", ["Ann sang.", "", "Bo did not."]),
        ("spaced.txt", "Ann sang .\nBo did not .\n", ["Ann sang .", "Bo did not ."]),
        ("raw.tsv", "text\nAnn sang.\n", ["Ann sang."]),
        ("raw.jsonl", '{"text": "\\n Ann\\r\\nsang. ", "label": "news"}\n', ["\n Ann\r\nsang. "]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_words_to_tag_are_told_from_running_text(tmp_path, name, content, expected):
    records = read(tmp_path / name, content, "tags")
    assert [record.text if record.words is None else record.words for record in records] == expected


def test_a_line_is_strict_json_on_one_line():
    line = as_line({"id": float("nan"), "scores": [1.0, float("inf")], "word": "é\u2028\ud83d"})
    (stored,) = line.encode().decode().splitlines()
    parsed = json.loads(stored, parse_constant=pytest.fail)
    assert parsed == {"id": None, "scores": [1.0, None], "word": "é\u2028\ud83d", "predictions_format": 1}


def test_only_earlier_predictions_are_replaced(tmp_path):
    data, earlier, edited = tmp_path / "data.jsonl", tmp_path / "earlier.jsonl", tmp_path / "edited.jsonl"
    data.write_text(as_line({"index": 0, "text": "a"}))
    earlier.write_text(as_line({"index": 0}))
    edited.write_text(as_line({"index": 0}) + '{"index": 1, "label": "mine"}\n')
    (tmp_path / "link.jsonl").symlink_to(data)
    refused = {"data.jsonl": "is the input", "link.jsonl": "is the input", "edited.jsonl": "something other"}
    for name, message in (refused | {"": "is a folder", "new.csv": "JSON Lines", "new.jsonl.gz": "JSON Lines"}).items():
        with pytest.raises(UserError, match=message):
            checked_destination(str(tmp_path / name), str(data))
    before = sorted(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt), writing_lines(checked_destination(str(earlier), str(data))) as append:
        append([as_line({"index": 5})])
        raise KeyboardInterrupt
    assert (earlier.read_text(), sorted(tmp_path.iterdir())) == (as_line({"index": 0}), before)
    with writing_lines(earlier) as append:
        append([as_line({"index": 5})])
    assert earlier.read_text() == as_line({"index": 5})
    with pytest.raises(UserError, match="something other"), writing_lines(tmp_path / "late.jsonl"):
        (tmp_path / "late.jsonl").write_text("mine")
    assert (tmp_path / "late.jsonl").read_text() == "mine"
