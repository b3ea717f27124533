"""Labelled files in the layouts of GLUE, CoNLL and the hub's exports."""

import json

import pytest

from pretrain import UserError
from pretrain.config.experiment import DataConfig
from pretrain.data.readers import read_passages
from pretrain.data.readers.base import WORD_BREAK, Reading, ReadOptions
from pretrain.errors import DataSettingNeeded
from pretrain.finetuning.task_detection import find_task
from pretrain.objectives import OBJECTIVES

# A quotation that opens a cell and is never closed, and one that a cell continues after.
A, B, C, D = '" It was late , he said', "It was, late.", '"No" is what she said', 'He said no . "'
MNLI = "index promptID pairID genre sentence1_binary_parse sentence2_binary_parse sentence1_parse sentence2_parse"
GLUE = {
    "CoLA": ([], ["gj04", "{y}", "", "{a}"], "10"),
    "SST-2": (["sentence", "label"], ["{a} ", "{y}"], "10"),
    "MRPC": (["Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"], ["{y}", "7", "8", "{a}", "{b}"], "10"),
    "QQP": ("id qid1 qid2 question1 question2 is_duplicate".split(), ["1", "2", "3", "{a}", "{b}", "{y}"], "10"),
    "QNLI": ("index question sentence label".split(), ["0", "{a}", "{b}", "{y}"], ["entailment", "not_entailment"]),
    "RTE": ("index sentence1 sentence2 label".split(), ["0", "{a}", "{b}", "{y}"], ["entailment", "not_entailment"]),
    "WNLI": ("index sentence1 sentence2 label".split(), ["0", "{a}", "{b}", "{y}"], "10"),
    "MNLI": (
        f"{MNLI} sentence1 sentence2 label1 gold_label".split(),
        ["0", "3", "3n", "slate", "( a )", "( b )", "(ROOT a)", "(ROOT b)", "{a}", "{b}", "other", "{y}"],
        ["neutral", "contradiction"],
    ),
    "STS-B": (
        "index genre filename year old_index source1 source2 sentence1 sentence2 score".split(),
        ["0", "main-captions", "MSRvid", "2012test", "0001", "none", "none", "{a}", "{b}", "{y}"],
        ["5.0", "3.8"],
    ),
}
SENTENCES = [(["EU", "rejects", '"'], ["B-ORG", "O", "O"]), (["#", "1,5", "Ann"], ["O", "O", "B-PER"])] * 2
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "excel": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}


def with_a_blank_row(text):
    *above, last = text.splitlines()
    return "\n".join([*above, "", last])


def columns(word_line, opening=""):
    return "".join(
        opening + "".join(word_line.format(n, *pair) + "\n" for n, pair in enumerate(zip(*one, strict=True), 1)) + "\n"
        for one in SENTENCES
    )


TAGGED = {
    "eng.train": "-DOCSTART- -X- -X- O\n\n" + columns("{1} NN I-NP {2}"),
    "train.txt": columns("{1} {2}"),
    "train.tsv": columns("{1}\t{2}"),
    "headed.tsv": "token\tlabel\n" + columns("{1}\t{2}"),
    "words.tsv": "words\tlabels\n\n" + columns("{1}\t{2}"),
    "train.conllu": columns("{0}\t{1}\t_\t{2}" + "\t_" * 6, "# sent_id = 1\n# a remark\n1-2\tEUs" + "\t_" * 8 + "\n"),
    "uer.tsv": "text_a\tlabel\n" + "".join(f"{' '.join(words)}\t{' '.join(tags)}\n" for words, tags in SENTENCES),
    "hub.jsonl": "".join(json.dumps({"tokens": w, "pos_tags": [1] * 3, "ner_tags": t}) + "\n" for w, t in SENTENCES),
    "hub.json": json.dumps([{"tokens": words, "tags": tags} for words, tags in SENTENCES]),
}


def read(path, content, objective=None, **settings):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    data = DataConfig(train=str(path), cache=str(path.parent / "cache"), **settings)
    task = objective or find_task(data)
    passages = read_passages(Reading(path, ReadOptions.of(data, "label", OBJECTIVES[task].needs.label_kind)))
    return task, [(passage.text, passage.target, passage.label) for passage in passages]


@pytest.mark.parametrize("name", GLUE)
def test_glues_layouts_need_no_settings(tmp_path, name):
    header, cells, labels = GLUE[name]
    records = [(A, B, labels[0]), (C, D, labels[1]), (B, A, labels[1])]
    rows = [header] * bool(header) + [[cell.format(a=a, b=b, y=y) for cell in cells] for a, b, y in records]
    expected = [(a, b if "{b}" in cells else "", y) for a, b, y in records]
    for save in (*SAVED.values(), with_a_blank_row):
        found = read(tmp_path / "train.tsv", save("".join("\t".join(row) + "\n" for row in rows)))
        assert found == ("regression" if name == "STS-B" else "cls", expected)


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_sentences_need_no_settings(tmp_path, name):
    expected = [(WORD_BREAK.join(words), "", WORD_BREAK.join(tags)) for words, tags in SENTENCES]
    for save in SAVED.values():
        assert read(tmp_path / name, save(TAGGED[name])) == ("tagging", expected)


def test_a_table_of_texts_without_spaces_is_not_taken_for_conll(tmp_path):
    found = read(tmp_path / "train.tsv", "label\ttext_a\n1\t房间很干净\n0\t服务太差\n")
    assert found == ("cls", [("房间很干净", "", "1"), ("服务太差", "", "0")])


def test_another_column_of_conll_can_be_the_tag(tmp_path):
    _, records = read(tmp_path / "eng.train", TAGGED["eng.train"], label_column=3)
    assert {label for *_, label in records} == {WORD_BREAK.join(["I-NP"] * 3)}


def test_an_integer_is_one_class_however_it_is_written(tmp_path):
    task, records = read(tmp_path / "a.csv", "text,label\none doc,1.0\ntwo docs,1\nthree docs,0.00\n")
    assert (task, [label for *_, label in records]) == ("cls", ["1", "1", "0"])


def table(labels, heading="label"):
    return f"text,{heading}\n" + "".join(f"doc number {n},{label}\n" for n, label in enumerate(labels))


def test_a_fraction_in_the_last_row_of_the_last_file_makes_it_regression(tmp_path):
    (tmp_path / "a.csv").write_text(table([0, 1, 2]))
    (tmp_path / "b.csv").write_text(table([0, 1, 2] * 1000 + [1.5]))
    assert find_task(DataConfig(train=f"{tmp_path}/*.csv", cache=str(tmp_path / "cache"))) == "regression"


def test_integers_that_may_be_amounts_need_the_objective(tmp_path):
    ratings, prices = [1, 2, 3, 4, 5] * 4, range(100, 3000, 70)
    for content, settings in [
        (table(ratings, "score"), {}),
        (table(ratings, "Stars"), {"label_column": "stars"}),
        (table(prices), {}),
    ]:
        with pytest.raises(UserError, match=r"(?s)classes or amounts.*objective.name"):
            read(tmp_path / "a.csv", content, **settings)
    for content in (table(ratings), table([0, 1] * 4, "score"), table(range(100)), table([*prices] * 3)):
        assert read(tmp_path / "a.csv", content)[0] == "cls"


@pytest.mark.parametrize(
    ("labels", "ending", "task"),
    [
        ([0, 1, 1, 1], "Total,3\nAverage,0.75\n", "cls"),
        ([0, 1, 1, 1], ",0.75\n", "cls"),
        (["a", "b", "a"], "Grand Total:,3\n", "cls"),
        (["a", "b", "a"], "3,Total\n", "cls"),
        ([1.5, 2.5, 3.5], "TOTAL,7.5\n", "regression"),
        ([1.5, 2.5, 3.5], "Mean,2.5\n", "regression"),
        ([1.5, 2.5] * 5, "合计,20\n", "regression"),
    ],
)
def test_a_spreadsheets_totals_are_no_records(tmp_path, labels, ending, task):
    if ending.startswith(","):  # a record without a text is dropped once it is tokenized
        (tmp_path / "a.csv").write_text(table(labels) + ending)
        assert find_task(DataConfig(train=str(tmp_path / "a.csv"), cache=str(tmp_path / "cache"))) == task
    else:
        assert read(tmp_path / "a.csv", table(labels) + ending) == (task, read(tmp_path / "b.csv", table(labels))[1])


def test_a_text_may_be_the_word_total(tmp_path):
    _, records = read(tmp_path / "a.csv", "text,label\none doc,item\nTotal,amount\ntwo docs,item\nTotal,amount\n")
    assert [text for text, *_ in records] == ["one doc", "Total", "two docs", "Total"]


def test_quoting_can_be_turned_off_and_on(tmp_path):
    content = 'text\tlabel\n"Whole."\ta\nplain\tb\n'
    assert read(tmp_path / "a.tsv", content)[1][0][0] == "Whole."
    assert read(tmp_path / "a.tsv", content, quoting=False)[1][0][0] == '"Whole."'
    unclosed = 'text\tlabel\n"Open\ta\nplain\tb\n'
    assert read(tmp_path / "a.tsv", unclosed)[1] == [('"Open', "", "a"), ("plain", "", "b")]
    with pytest.raises(UserError, match=r"(?s)line 2: a broken row.*data.quoting"):
        read(tmp_path / "a.tsv", unclosed, quoting=True)


@pytest.mark.parametrize(
    ("name", "content", "objective", "message"),
    [
        ("test.tsv", "index\tsentence\n0\tone doc\n", None, "no field 'label'.*'index', 'sentence'"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', None, "line 2: no field 'label'"),
        ("a.csv", "text;score\none doc;1,5\ntwo docs;3,500\n", None, "line 3: .* thousands or a fraction"),
        ("a.csv", "text;score\none doc;1,5\ntwo docs;1.234,5\n", None, "line 3: 'score' is not a number"),
        ("a.csv", "text;label\none doc;1\ntwo docs;3,5\nthree docs;0,2\n", None, "fractions or join several classes"),
        ("a.jsonl", '{"text": "a", "label": NaN}\n', "regression", "line 1: 'label' is not a number"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}\n', "tagging", "line 1: 2 words, but 1 tags"),
        ("a.csv", "tokens,tags\n['a' 'b'],[0 1]\n", "tagging", "line 2: 'tags' is a list written as text"),
        ("a.csv", "text,score\none doc,n/a\ntwo docs,3.5\nthree docs,2\n", None, "line 2: 'score' is not a number"),
        ("a.tsv", "text\tlabel\na b c\tO O\na b\tO B-X\nb a\tO O\n", None, "line 2: 3 words, but 2 tags"),
        ("a.tsv", "genre\tsentence2\tlabel\nnews\tone doc\t1\n", None, "'sentence2', but no field 'sentence1'"),
        ("a.jsonl", '{"premise": "one doc", "label": 1}\n', None, "'premise', but no field 'hypothesis'"),
        ("a.jsonl", '{"text": "a", "labels": [1]}\n{"text": "b", "labels": [0, 1]}\n', "cls", "line 2: .* 2 labels"),
        ("a.conll", "a O\nb O\n\nc O\nd\n", None, "sentence at line 4: word 2 has 1 columns"),
    ],
)
def test_a_wrong_record_is_named(tmp_path, name, content, objective, message):
    with pytest.raises(UserError, match=message) as raised:
        read(tmp_path / name, content, objective)
    assert isinstance(raised.value, DataSettingNeeded) == ("data." in raised.value.remedy)


def test_scores_as_a_german_or_a_japanese_spreadsheet_saves_them(tmp_path):
    clean = read(tmp_path / "clean.csv", "text,score\none doc,3.5\ntwo docs,-0.125\nthree docs,2\n", None)
    for saved in ("one doc;3,5\ntwo docs;-0,125\nthree docs;2\n", "one doc;３．５\ntwo docs;−0.125\nthree docs;２\n"):
        assert read(tmp_path / "saved.csv", f"text;score\n{saved}", None) == clean
