"""Files of pairs as their makers write them."""

import json

import pandas
import pytest

from pretrain import UserError
from pretrain.data.readers import read_passages
from pretrain.data.readers.base import WORD_BREAK, Reading, ReadOptions
from tests.support.embeddings import write_records
from tests.support.stages import data_of

QUERY, POSITIVE, NEGATIVES = "who's there?", "Ann is there, too.", ["Bob's not.", 'She said "no".']
EXPECTED = [[QUERY, POSITIVE, *NEGATIVES]] * 2
TITLED = [{"title": "Ann is", "text": "there, too."}]


def read(path, **options):
    passages = read_passages(Reading(path, ReadOptions(needs_column="target", label_kind="pairs", **options)))
    return [[passage.text, *passage.target.split(WORD_BREAK)] for passage in passages]


@pytest.mark.parametrize(
    "record",
    [
        {"query": QUERY, "positive": POSITIVE, "negatives": NEGATIVES, "id": 1, "score": 0.9},
        {"Anchor": QUERY, "Positive": POSITIVE, "negative_1": NEGATIVES[0], "negative_2": NEGATIVES[1], "neg3": None},
        {"Query": QUERY, "Positive": POSITIVE, "Hard Negative": NEGATIVES[0], "negative_passage 2": NEGATIVES[1]},
        {"query": QUERY, "pos": [POSITIVE], "neg": [*NEGATIVES, ""], "neg_scores": [1, 2]},
        {"query": QUERY, "positive_passages": TITLED, "negative_passages": [{"text": text} for text in NEGATIVES]},
        {"question": QUERY, "answers": ["Ann"], "positive_ctxs": TITLED, "hard_negative_ctxs": NEGATIVES},
    ],
)
def test_the_usual_layouts_give_the_same_pairs(tmp_path, record):
    (document := tmp_path / "pairs.json").write_text(json.dumps([record] * 2, indent=2))
    assert read(write_records(tmp_path / "pairs.jsonl", [record] * 2)) == read(document) == EXPECTED


def test_tables_give_them_too(tmp_path):
    table = pandas.DataFrame([{"query": QUERY, "positive": POSITIVE, "negatives": NEGATIVES}] * 2)
    table.to_csv(tmp_path / "lists.csv")
    table.to_parquet(tmp_path / "lists.parquet")
    table.assign(negatives=json.dumps(NEGATIVES)).to_csv(tmp_path / "excel.csv", sep=";", encoding="utf-8-sig")
    table.assign(positive=[TITLED] * 2).to_csv(tmp_path / "objects.csv")
    for name in ("lists.csv", "lists.parquet", "excel.csv", "objects.csv"):
        assert read(tmp_path / name) == EXPECTED
    (triples := tmp_path / "triples.tsv").write_text(f"{QUERY}\t{POSITIVE}\t{NEGATIVES[0]}\n" * 2)
    assert read(triples) == [row[:3] for row in EXPECTED]
    assert read(triples, text_column=2, target_column=1) == [[POSITIVE, QUERY]] * 2
    triples.write_text(f"q1\t{QUERY}\t{POSITIVE}\nq2\t{QUERY}\t{POSITIVE}\n")
    with pytest.raises(UserError, match=r"data\.text_column"):
        read(triples)
    pandas.read_parquet(tmp_path / "lists.parquet").to_csv(tmp_path / "arrays.csv")
    with pytest.raises(UserError, match="list without commas"):
        read(tmp_path / "arrays.csv")


def test_a_title_is_a_query_and_each_positive_makes_a_pair(tmp_path):
    titled = write_records(tmp_path / "titled.jsonl", [{"id": "1", "title": QUERY, "text": POSITIVE, "label": 2}])
    assert read(titled, prefixes=("q: ", "d: ")) == [[f"q: {QUERY}", f"d: {POSITIVE}"]]
    several = write_records(tmp_path / "several.jsonl", [{"query": QUERY, "pos": NEGATIVES, "neg": POSITIVE}])
    assert read(several) == [[QUERY, text, POSITIVE] for text in NEGATIVES]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"sentence1": QUERY, "sentence2": POSITIVE, "label": 0}], "takes every pair as a match"),
        ([{"query": QUERY, "passage": POSITIVE, "Relevant": 0}], "takes every pair as a match"),
        ([{"sentence1": QUERY, "sentence2": POSITIVE, "similarity_score": 0.0}], "takes every pair as a match"),
        ([{"query": QUERY, "positive": "[{'text': 'a'}\n {'text': 'b'}]"}], "list without commas"),
        ([{"question": QUERY, "answer": "Ann", "context": POSITIVE}], "could be in any of 'answer', 'context'"),
        ([{"text": POSITIVE}], r"(?s)no field for the query.*objective.pairs: spans"),
        ([{"query": QUERY, "positive": POSITIVE}, {"query": QUERY, "positive": " "}], "line 2: its positive is empty"),
        ([{"query": QUERY, "positive": POSITIVE}, {"query": "", "positive": "a"}], "line 2: its query is empty"),
        ([{"query": QUERY, "positive": POSITIVE}, {"query": QUERY}], "line 2: no field 'positive'"),
        ([{"query": QUERY, "positive": POSITIVE, "negatives": [17]}], "'negatives' is of type int"),
    ],
)
def test_what_is_no_pair_is_refused(tmp_path, records, message):
    with pytest.raises(UserError, match=message):
        read(write_records(tmp_path / "pairs.jsonl", records))


def test_plain_text_is_refused_with_the_setting_for_it(tmp_path):
    (text := tmp_path / "text.txt").write_text("One sentence, and another.\nA third one.\n")
    with pytest.raises(UserError, match=r"objective.pairs: spans"):
        read(text)


def test_no_text_is_taken_for_the_separator_and_a_query_is_on_one_side_of_the_split(workspace):
    words = workspace.documents[5].split()
    records = [
        {"query": f"{a} {b}", "positive": f"ban [SEP] {c}{WORD_BREAK}kit", "negatives": ["den"]}
        for a in ("ban", "bat", "ben", "bet", "bin")
        for b in ("kan", "kat", "ken", "ket")
        for c in words[:2]
    ]
    file = write_records(workspace.folder / "pairs.jsonl", records)
    data = data_of(workspace.experiment(objective__name="contrastive", data__train=file, data__holdout=0.2))
    sides = [list(examples.every()) for examples in (data.train_examples, data.eval_examples)]
    assert {len(example.sequence_lengths) for side in sides for example in side} == {3}
    trained, scored = ({tuple(example.input_ids[:4]) for example in side} for side in sides)
    assert scored and trained.isdisjoint(scored) and len(trained | scored) == 20
