"""Several classes for a record: the layouts of their files, and their metrics against scikit-learn."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from sklearn import metrics

import pretrain
from pretrain import UserError
from pretrain.build.data import load_data
from pretrain.config.experiment import DataConfig
from pretrain.finetuning.task_detection import find_task
from pretrain.objectives.task_metrics import multilabel_metrics
from tests.support.labelled import records
from tests.support.objectives import small
from tests.support.processes import Job
from tests.support.stages import inputs_of
from tests.support.workspace import WORDS

NAMES = ["art", "film", "sport"]
SETS = [["art"], [], ["film", "sport"], ["sport"], ["art", "film", "sport"], ["film"]]
FLAGS = [[int(name in names) for name in NAMES] for names in SETS]
IDS = [[NAMES.index(name) for name in names] for names in SETS]
TEXTS = [f"{word} ban bat ben ." for word in WORDS[: len(SETS)]]


def lines(labels):
    return "".join(json.dumps({"text": text, "labels": one}) + "\n" for text, one in zip(TEXTS, labels, strict=True))


def cells(heading, labels):
    rows = (f"{n}\t{text}\t{one}\n" for n, (text, one) in enumerate(zip(TEXTS, labels, strict=True)))
    return f"id\tcomment_text\t{heading}\n" + "".join(rows)


def columns(kind=int):
    return cells("\t".join(NAMES), ["\t".join(str(kind(flag)) for flag in row) for row in FLAGS])


LAYOUTS = {
    "names.jsonl": (lines(SETS), NAMES),
    "ids.jsonl": (lines(IDS), list("012")),
    "flags.jsonl": (lines(FLAGS), list("012")),
    "floats.jsonl": (lines(np.array(FLAGS, float).tolist()), list("012")),
    "bars.tsv": (cells("labels", map("|".join, SETS)), NAMES),
    "commas.tsv": (cells("category", map(", ".join, SETS)), NAMES),
    "pandas.tsv": (cells("labels", SETS), NAMES),
    "numpy.tsv": (cells("labels", map(np.array, SETS)), NAMES),
    "numpy_flags.tsv": (cells("labels", np.array(FLAGS, float)), list("012")),
    "columns.tsv": (columns(), NAMES),
    "truths.tsv": (columns(bool), NAMES),
}


def read(workspace, name, content=None, objective=None, **settings):
    """The objective, the classes, and each example's labels."""
    path = workspace.folder / name
    if content:
        path.write_text(content)
    objective = objective or find_task(DataConfig(train=str(path), cache=str(workspace.folder / "cache"), **settings))
    settings = {f"data__{key}": value for key, value in settings.items()}
    experiment = workspace.experiment(objective__name=objective, data__train=path, data__holdout=0, **settings)
    examples = load_data(experiment, inputs := inputs_of(experiment)).train_examples.every()
    return objective, list(inputs.objective.classes), [one.targets[objective].labels[0].tolist() for one in examples]


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_needs_no_settings(workspace, name):
    content, classes = LAYOUTS[name]
    assert read(workspace, name, content) == ("multilabel", classes, FLAGS)


def test_parquet_has_columns_or_a_list_of_class_labels(workspace):
    table = pyarrow.table({"text": TEXTS} | dict(zip(NAMES, np.transpose(FLAGS), strict=True)))
    pyarrow.parquet.write_table(table, workspace.folder / "columns.parquet")
    features = {"labels": {"_type": "List", "feature": {"_type": "ClassLabel", "names": NAMES}}}
    table = pyarrow.table(
        {"text": TEXTS, "labels": IDS}, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    pyarrow.parquet.write_table(table, workspace.folder / "hub.parquet")
    assert read(workspace, "columns.parquet") == read(workspace, "hub.parquet") == ("multilabel", NAMES, FLAGS)


def test_settings_choose_the_columns_and_name_the_numbers(workspace):
    chosen = read(workspace, "a.tsv", columns(), label_column="sport,art")
    assert chosen == ("multilabel", ["sport", "art"], [[row[2], row[0]] for row in FLAGS])
    assert read(workspace, "a.jsonl", lines(FLAGS), class_names=NAMES) == ("multilabel", NAMES, FLAGS)


def test_a_class_may_be_named_like_a_fact_about_the_text(workspace):
    names = ["offensive_language", "delivery time", "source"]
    content = cells("\t".join([*names, "split"]), ["\t".join(map(str, [*row, 0])) for row in FLAGS])
    assert read(workspace, "a.tsv", content) == ("multilabel", names, FLAGS)


def test_the_validation_file_needs_a_column_for_every_class(workspace):
    (dev := workspace.folder / "dev.tsv").write_text("text\tsport\tart\nbet bet\t1\t0\n")
    with pytest.raises(UserError, match=r"dev.tsv does not say which records have the class 'film'"):
        read(workspace, "a.tsv", columns(), eval=str(dev))


def test_intervals_are_single_classes(workspace):
    bins = ["(0, 10]", "(10, 20]", "[20, 30)"]
    assert read(workspace, "a.tsv", cells("label", bins * 2)) == ("cls", bins, [0, 1, 2] * 2)


def test_each_class_gets_its_examples(workspace):
    *_, flags = read(workspace, "a.jsonl", lines(SETS), examples_per_class=1)
    assert np.sum(flags, 0).min() >= 1
    assert [0, 0, 0] in flags
    assert len(flags) < len(FLAGS)


@pytest.mark.parametrize(
    ("name", "content", "objective", "message"),
    [
        ("a.tsv", cells("a\tb", ["0\t1", "1\t0"] * 3), None, "no record has a 1 in two"),
        ("a.tsv", cells("a\tb", ["1\t1"] * 5 + ["1\t-1"]), None, "line 7: 'b' is neither 0 nor 1"),
        ("a.tsv", cells("labels", ["0", "1", "0,1"] * 2), None, "regression for numbers, or multilabel"),
        ("a.tsv", cells("labels", ["a|b, c", "a"] * 3), "multilabel", "two kinds of separators"),
        ("a.tsv", "text\tlabel\n" + "ban\ta\nbat\tb\n" * 60 + "ben\ta|b\n", None, "objective.name: multilabel"),
        ("a.jsonl", lines([*FLAGS[:5], [0, 1]]), None, "not every record has as many"),
        ("a.jsonl", lines([*SETS[:5], None]), None, "line 6: 'labels' is not a list"),
        ("a.tsv", cells("labels", ["[0.5 0.25]"] * 6), "multilabel", "neither a class nor"),
        ("a.jsonl", lines([["B-PER", "O", "O"]] * 6), None, "5 words, but 3 tags"),
        ("a.jsonl", lines([[2, 0, 0]] * 6), None, "5 words, but 3 tags"),
        ("a.tsv", cells("labels", [["B", "O", "O"]] * 6).replace("comment_", ""), None, "a list written as text"),
        ("a.jsonl", lines([[]] * 6), "multilabel", "No record .* has a class"),
    ],
)
def test_what_is_unclear_or_wrong_is_refused(workspace, name, content, objective, message):
    with pytest.raises(UserError, match=message):
        read(workspace, name, content, objective)


def test_pairs_in_named_columns_are_no_questions(workspace):
    (path := workspace.folder / "a.jsonl").write_text(
        '{"a": "ban", "b": "bat", "y": []}\n{"a": "ben", "b": "bet", "y": ["p", "q"]}\n'
    )
    columns = {"text_column": "a", "target_column": "b", "label_column": "y"}
    assert find_task(DataConfig(train=str(path), cache=str(workspace.folder / "cache"), **columns)) == "multilabel"


def scikit_learn(labels, predictions):
    f1 = {
        f"{kind}_f1": metrics.f1_score(labels, predictions, average=kind, zero_division=np.nan)
        for kind in ("micro", "macro")
    }
    return f1 | {"accuracy": metrics.accuracy_score(labels, predictions)}


def test_metrics_with_classes_that_never_occur():
    labels, predictions = np.random.default_rng(0).random((2, 50, 6)) < 0.2
    labels[:, :2] = predictions[:, 1:3] = False
    assert multilabel_metrics(labels, predictions) == pytest.approx(scikit_learn(labels, predictions))


def write_words(path, count, seed):
    """A text's classes are those of three words that it has."""
    rows = [
        {"text": " ".join(words), "labels": sorted(set(words) & set(WORDS[:3]))} for words, _ in records(count, seed)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@pytest.mark.slow
def test_the_export_scores_in_the_stock_pipeline_as_in_finetune_and_evaluate(workspace):
    train, dev = workspace.folder / "train.jsonl", workspace.folder / "dev.jsonl"
    write_words(train, 96, 0)
    rows = write_words(dev, 40, 1)
    experiment = workspace.experiment(
        model__overrides=small("modernbert-tiny"),
        data__train=train,
        data__eval=dev,
        eval_every=100,
        steps=40,
        optimizer__lr=1e-2,
        batch__sequences=16,
    )
    report = pretrain.finetune("modernbert-tiny", experiment, seeds=1)
    found = transformers.pipeline("text-classification", report["model"], top_k=None)([row["text"] for row in rows])
    chances = np.array(
        [[{one["label"]: one["score"] for one in scores}[name] for name in WORDS[:3]] for scores in found]
    )
    labels = np.array([[name in row["labels"] for name in WORDS[:3]] for row in rows])
    expected = scikit_learn(labels, chances > 0.5) | {"loss": metrics.log_loss(labels.ravel(), chances.ravel())}
    assert report["mean"] == pytest.approx(expected, abs=1e-5)
    assert expected["micro_f1"] > 0.7
    (moved := workspace.folder / "elsewhere").mkdir()
    for file in (workspace.folder / "run/model").iterdir():
        (moved / file.name).write_bytes(file.read_bytes())
    assert pretrain.evaluate(moved, eval_data=str(dev)) == pytest.approx(expected | {"predictions": 40}, abs=1e-5)


@pytest.mark.integration
def test_two_ranks_draw_the_same_records_and_give_the_same_losses(workspace):
    write_words(train := workspace.folder / "train.jsonl", 64, 0)
    settings = {"objective__name": "multilabel", "data__train": train, "data__examples_per_class": 4, "eval_every": 6}
    settings |= {"batch__sequences": 3, "deepspeed": {"gradient_accumulation_steps": 2}}
    workspace.train("alone", **settings)
    job = Job(workspace.folder, ["train", *workspace.flags(**settings)], ranks=2)
    assert job.statuses() == [0, 0], job.output
    for key in ("loss", "eval_loss", "eval_micro_f1"):
        assert workspace.series(key=key) == pytest.approx(workspace.series("alone", key), abs=1e-5)
