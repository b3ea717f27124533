"""Files of questions: each layout reads alike, and a wrong answer is named."""

import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrain import UserError
from pretrain.config.experiment import DataConfig
from pretrain.data.readers import read_passages
from pretrain.data.readers.base import Reading, ReadOptions
from pretrain.data.readers.squad import Question
from pretrain.finetuning.task_detection import find_task
from tests.support.questions import make_questions, write_rows, write_squad

ROWS = make_questions(2, unanswerable=True)
GOOD = {"id": "good", "question": "Where?", "context": "e\u0301 \U0001f600 \ud83d in Oslo"}
GOOD |= {"answers": {"text": [" Oslo"], "answer_start": [9]}}
WRITERS = {
    "squad.json": write_squad,
    "indented.json": lambda path, rows: write_squad(path, rows, indent=2),
    "array.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"data": rows})),
    "flat.jsonl": write_rows,
    "flat.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
}


def read(path, **settings):
    reading = Reading(path, ReadOptions.of(DataConfig(**settings), "label", "answers"))
    found = [(one.text, one.target, Question.from_label(one.label)) for one in read_passages(reading)]
    return [(text, asked, question.title, question.answers) for text, asked, question in found], reading


def task_of(path, **settings):
    return find_task(DataConfig(train=str(path), cache=str(path.parent / "cache"), **settings))


@pytest.mark.parametrize("name", WRITERS)
def test_each_layout_gives_the_same_questions_and_is_detected(tmp_path, name):
    WRITERS[name](tmp_path / name, ROWS)
    answers = [list(map(list, zip(r["answers"]["answer_start"], r["answers"]["text"], strict=True))) for r in ROWS]
    expected = [(row["context"], row["question"], row["title"], own) for row, own in zip(ROWS, answers, strict=True)]
    assert read(tmp_path / name)[0] == expected
    assert task_of(tmp_path / name) == "qa"


def test_fields_may_have_other_names_and_offsets_count_the_original_characters(tmp_path):
    row = {"q": GOOD["question"], "passage": GOOD["context"], "spans": GOOD["answers"]}
    names = {"text_column": "passage", "target_column": "q", "label_column": "spans"}
    (((context, _, _, answers),), _) = read(write_rows(tmp_path / "a.jsonl", [row]), **names)
    assert answers == [[10, "Oslo"]] and context[10:] == "Oslo"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": {"text": ["Oslo"], "answer_start": [11]}}, "an answer_start is 11, but its text is at 10"),
        ({"answers": [{"text": "Rome", "answer_start": 10}]}, "the context does not have that text"),
        ({"answers": {"text": ["Oslo"], "answer_start": [-4]}}, "not a whole number"),
        ({"answers": {"text": ["Oslo"], "answer_start": []}}, "1 texts, but 0 values"),
        ({"answers": ["Oslo"]}, "do not have the fields text and answer_start"),
        ({"is_impossible": True}, "is_impossible is true, but it has 1 answers"),
        ({"context": None}, "its context is not text"),
        ({"question": " "}, "its question is empty"),
    ],
)
def test_a_bad_question_is_named_or_counted(tmp_path, change, message):
    file = write_rows(tmp_path / "a.jsonl", [GOOD | {"id": "x7"} | change, GOOD])
    with pytest.raises(UserError, match=f"line 1: in question 'x7', .*{message}"):
        read(file)
    found, reading = read(file, skip_bad_records=True)
    assert (len(found), reading.skipped, task_of(file)) == (1, 1, "qa")


def test_questions_with_a_label_are_pairs_to_classify_unless_the_answers_are_named(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [row | {"label": len(row["answers"]["text"])} for row in ROWS])
    pair = {"text_column": "context", "target_column": "question"}
    assert task_of(file, **pair) == task_of(file, text_column="question", target_column="context") == "cls"
    assert task_of(file) == task_of(file, **pair, label_column="answers") == "qa"


def test_the_published_dev_set_is_read_whole(shared):
    file = shared / "data/tasks/squad/dev-v1.1-part1.json.xz"
    paragraphs = [
        p for article in json.loads(lzma.decompress(file.read_bytes()))["data"] for p in article["paragraphs"]
    ]
    expected = [(p["context"], [one["text"].strip() for one in q["answers"]]) for p in paragraphs for q in p["qas"]]
    assert [(context, [text for _, text in answers]) for context, _, _, answers in read(file)[0]] == expected
