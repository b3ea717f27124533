"""The classes, the head and the sequence length that a task gets from its files and its model."""

import csv
import json

import pyarrow as pa
import pytest
import torch
import transformers
from pyarrow import parquet

from pretrain import UserError
from pretrain.build.data import load_data
from pretrain.build.model import create_model
from pretrain.build.starting_point import find_start
from pretrain.commands import dispatch
from pretrain.data.store.labels import label_of
from tests.support.stages import data_of, inputs_of
from tests.support.workspace import PIECES, SHAPE, WORDS, StopAfter

NEWS = ["world", "sport", "business"]


def texts(count):
    return [f"{WORDS[n % len(WORDS)]} {WORDS[n // len(WORDS)]}" for n in range(count)]


def write_table(workspace, labels, name="train.csv", rows=None):
    with (path := workspace.folder / name).open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(rows or texts(len(labels)), labels, strict=True)])
    return path


def write_as_datasets(path, columns, features):
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    if path.suffix == ".parquet":
        parquet.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    return path


def write_classes(path, labels, names=NEWS):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    return write_as_datasets(path, {"text": texts(len(labels)), "label": labels}, features)


def write_tags(workspace, sentences):
    rows = [{"tokens": WORDS[: len(tags)], "tags": tags} for tags in sentences]
    workspace.corpus.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return workspace.corpus


def learned(workspace, train, objective="cls", **settings):
    """The classes in the order of their ids, and the label ids of the training and the validation set."""
    experiment = workspace.experiment(objective__name=objective, data__train=train, data__holdout=0, **settings)
    inputs = inputs_of(experiment)
    data = load_data(experiment, inputs)
    sets = [[one.build(n, 0) for n in range(len(one))] for one in (data.train_examples, *data.eval_sets.values())]
    return list(inputs.config.id2label.values()), *(inputs.objective.labels_of(one).tolist() for one in sets)


def classifier(workspace, names, **fields):
    folder = workspace.folder / "classifier"
    transformers.BertTokenizer({piece: number for number, piece in enumerate(PIECES)}).save_pretrained(folder)
    torch.manual_seed(0)
    fields |= {"id2label": dict(enumerate(names)), "vocab_size": len(PIECES), "initializer_range": 0.5}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**fields, **SHAPE))
    torch.nn.init.normal_(model.classifier.bias)
    model.save_pretrained(folder)
    return folder, model.eval()


def evaluate(workspace, capsys, model, *flags):
    capsys.readouterr()
    assert dispatch(["evaluate", str(model), "--json", f"--data.cache={workspace.folder}/cache", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_a_files_class_names_and_numbering_are_kept(workspace, ending):
    train = write_classes(workspace.folder / f"train.{ending}", [2, -1, 0, None, 2])
    assert learned(workspace, train) == (NEWS, [2, 0, 2])
    other_numbers = write_classes(workspace.folder / f"dev.{ending}", [0, 1, 2], sorted(NEWS))
    sets = {"a": str(other_numbers), "b": str(write_table(workspace, [1, "world"]))}
    train = write_classes(train, [0, 0, 0, 1, 2])
    assert learned(workspace, train, data__eval=sets)[2:] == ([2, 1, 0], [1, 0])
    with pytest.raises(UserError, match="none has a label"):
        learned(workspace, write_classes(train, [-1, -1]))
    with pytest.raises(UserError, match=r"not among the model's classes: '3'"):
        learned(workspace, write_classes(train, [0, 1, 3]))


def test_an_id_in_one_file_is_not_mistaken_for_a_name_in_another(workspace):
    stars = write_classes(workspace.folder / "dev.parquet", [0, 1], ["1", "2"])
    with pytest.raises(UserError, match="the label '1' is another class"):
        learned(workspace, write_table(workspace, [0, 1, 0, 1]), data__eval=stars)


@pytest.mark.parametrize("kind", ["Sequence", "List", None])
def test_a_list_of_class_labels_names_the_tags(workspace, kind):
    feature = {"names": ["O", "B-PER", "I-PER"], "_type": "ClassLabel"}
    features = {"ner_tags": {"feature": feature, "_type": kind} if kind else [feature]}
    columns = {"tokens": [WORDS[:3]], "ner_tags": [[1, 2, 0]]}
    train = write_as_datasets(workspace.folder / "train.parquet", columns, features)
    assert learned(workspace, train, "tagging") == (["O", "B-PER", "I-PER"], [1, 2, 0])


@pytest.mark.parametrize(
    ("labels", "listed", "classes", "ids"),
    [
        (["True", "TRUE", "false", "true"], None, ["TRUE", "false"], [0, 0, 1, 0]),
        (["10", "01", "1", "2", "+2"], None, ["1", "2", "10"], [2, 0, 0, 1, 1]),
        (["02", "01"], None, ["01", "02"], [1, 0]),
        (["C", "C++", "None", "food, drink"], None, ["C", "C++", "None", "food, drink"], [0, 1, 2, 3]),
        (["spam", "Spam", "ham"], ["spam", "ham"], ["spam", "ham"], [0, 0, 1]),
        (["US", "us", "NA"], ["NA", "us", "US"], ["NA", "us", "US"], [2, 1, 0]),
        ([-1, 0, 1], [-1, 0, 1], ["-1", "0", "1"], [0, 1, 2]),
        ([2, 0], NEWS, NEWS, [2, 0]),
    ],
)
def test_labels_with_one_reading_get_it(workspace, labels, listed, classes, ids):
    assert learned(workspace, write_table(workspace, labels), data__class_names=listed) == (classes, ids)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", "NaN"], "'NaN', which often means none"),
        (["a", "b", "#N/A"], "'#N/A', which often means none"),
        ([0, 1, -1], "'-1' beside '0'"),
        ([0, 1, "unsure"], "'unsure' among numbers"),
        (["spam", "Spam", "ham"], "'Spam', 'spam', which may be one class or several"),
        (["spam", "spam.", "ham"], "which may be one class or several"),
        (["spam", "ｓｐａｍ", "ham"], "which may be one class or several"),
        (["a", "b", "a|b"], "lists several classes"),
        (["[0, 1]", "[1, 1]"], "lists several classes"),
    ],
)
def test_labels_with_two_readings_are_refused(workspace, labels, message):
    with pytest.raises(UserError, match=f"(?s){message}.*data.class_names"):
        learned(workspace, write_table(workspace, labels))


@pytest.mark.parametrize("tags", ["B-PER I-PER O 0", "B-PER I-PER O PER", "B-PER O B-", "PER LOC O 0", "B I O X"])
def test_a_stray_tag_is_refused(workspace, tags):
    with pytest.raises(UserError, match=f"as its other tags do: '{tags.split()[-1]}'"):
        learned(workspace, write_tags(workspace, [tags.split()]), "tagging")


def test_the_validation_split_leaves_every_class_in_training_and_scores_two(workspace):
    def sides(labels):
        experiment = workspace.experiment(objective__name="cls", data__train=write_table(workspace, labels))
        data = data_of(experiment)
        corpora = (data.train, data.validation)
        return [{label_of(*one.locate(n)) for n in range(one.num_documents)} for one in corpora]

    labels = ["a", "b"] * 30 + [f"rare {n}" for n in range(60)]
    train, validation = sides(labels)
    assert (train, validation) == (set(labels), {"a", "b"})
    for first in (0, 10, 20):
        assert sides(["a"] * first + ["b"] * 2 + ["a"] * (60 - first)) == [{"a", "b"}] * 2


def test_a_loaded_head_is_kept_only_for_its_own_classes(workspace):
    folder, stock = classifier(workspace, ["BUSINESS", "WORLD", "SPORT"])

    def head(train):
        settings = {"model__name": folder, "model__overrides": {}, "tokenizer__name": None}
        experiment = workspace.experiment(objective__name="cls", data__train=train, **settings)
        return create_model(experiment.model, find_start(experiment), inputs_of(experiment, str(folder)), 1).classifier

    for train, rows in [
        (write_table(workspace, NEWS), [0, 1, 2]),
        (write_classes(workspace.folder / "train.parquet", [0, 1, 2]), [1, 2, 0]),
    ]:
        kept = head(train)
        assert torch.equal(kept.weight, stock.classifier.weight[rows])
        assert torch.equal(kept.bias, stock.classifier.bias[rows])
    fresh = head(write_table(workspace, ["red", "green", "blue"]))
    assert not torch.isin(fresh.weight, stock.classifier.weight).any()
    assert not fresh.bias.any()


@pytest.mark.parametrize(
    ("names", "problem"),
    [(NEWS, "multi_label_classification"), (NEWS, "regression"), (["toxic"], "multi_label_classification")],
)
def test_a_head_of_another_kind_is_not_scored(workspace, capsys, names, problem):
    folder, _ = classifier(workspace, names, problem_type=problem)
    with pytest.raises(UserError, match=f"head is for {problem}"):
        evaluate(workspace, capsys, folder, f"--data.eval={write_table(workspace, [0, 1])}", "--objective.name=cls")


@pytest.mark.parametrize(
    ("objective", "words", "length"), [("cls", 5, 128), ("cls", 300, 302), ("cls", 600, 512), ("mlm", 300, 128)]
)
def test_the_default_length_is_what_the_records_need_and_the_model_takes(workspace, objective, words, length):
    longer = write_table(workspace, [0, 1], "dev.csv", ["bat", "ban " * words])
    settings = {"data__train": write_table(workspace, [0, 1]), "data__eval": longer, "data__max_length": None}
    assert inputs_of(workspace.experiment(objective__name=objective, **settings)).objective.max_length == length


@pytest.mark.parametrize(("objective", "model", "length"), [("mt", "marian-tiny", 202), ("prefixlm", "bert-tiny", 353)])
def test_the_default_length_also_fits_targets(workspace, objective, model, length):
    workspace.corpus.write_text(json.dumps({"text": "ban " * 150, "target": "bat " * 200}) + "\n")
    experiment = workspace.experiment(objective__name=objective, model__overrides={}, data__max_length=None)
    assert inputs_of(experiment, model).objective.max_length == length


@pytest.mark.slow
@pytest.mark.parametrize("names", [["WORLD", "SPORT", "BUSINESS"], ["LABEL_0", "LABEL_1", "LABEL_2"]])
def test_a_stock_classifier_is_scored_on_whole_texts_and_the_files_classes(workspace, capsys, names):
    folder, stock = classifier(workspace, names)
    rows, features = ["ban " * 200 + "kit " * 100, "bat den"], {"label": {"names": NEWS, "_type": "ClassLabel"}}
    file = write_as_datasets(workspace.folder / "dev.parquet", {"text": rows, "label": [2, 0]}, features)
    batch = transformers.AutoTokenizer.from_pretrained(folder)(rows, padding=True, return_tensors="pt")
    expected = stock(**batch, labels=torch.tensor([2, 0])).loss.item()
    assert evaluate(workspace, capsys, folder, f"--data.eval={file}")["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_fine_tuned_model_reads_whole_texts_and_answers_with_the_files_names(workspace, capsys):
    rows = ["ban " * 300 + f"{word} " * 20 for word in WORDS[1:4]]
    features = {"label": {"names": NEWS, "_type": "ClassLabel"}}
    train = write_as_datasets(workspace.folder / "train.parquet", {"text": rows, "label": [0, 1, 2]}, features)
    others = [f"{row} ban" for row in rows]
    flags = [f"--data.train={train}", f"--data.eval={write_table(workspace, NEWS, rows=others)}", "--seeds=1"]
    flags += [f"--output={workspace.folder}/tuned", f"--data.cache={workspace.folder}/cache", "--deepspeed={}"]
    flags += ["--steps=2", "--batch.sequences=3"]
    assert dispatch(["finetune", str(classifier(workspace, ["a", "b"])[0]), "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    answers = transformers.pipeline("text-classification", report["model"], top_k=None)(others)
    chances = [one["score"] for name, row in zip(NEWS, answers, strict=True) for one in row if one["label"] == name]
    assert len(chances) == 3
    assert report["mean"]["loss"] == pytest.approx(-torch.tensor(chances).log().mean().item(), abs=1e-4)
    assert evaluate(workspace, capsys, workspace.folder / "tuned")["loss"] == pytest.approx(report["mean"]["loss"])


@pytest.mark.slow
def test_integer_tags_are_ranked_by_accuracy(workspace, capsys):
    train = write_tags(workspace, [[0, 1, 0][:n] + [2] * m for n in (1, 2, 3) for m in range(8)])
    flags = [f"--data.train={train}", f"--output={workspace.folder}/tuned", f"--data.cache={workspace.folder}/cache"]
    flags += ["--seeds=1", "--steps=1", "--deepspeed={}", "--data.holdout=0.3"]
    assert dispatch(["finetune", str(classifier(workspace, NEWS)[0]), "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["mean"].keys() == {"loss", "accuracy", "matthews"}


@pytest.mark.slow
def test_a_resumed_run_keeps_its_classes_and_its_length(workspace):
    """As a run does that started before such labels were refused, and before the length followed the records."""
    labels = ["NaN", "TRUE", "True", "no"] * 4
    train = write_table(workspace, labels, rows=[f"{text} {'ban ' * 40}" for text in texts(16)])
    settings = {"objective__name": "cls", "data__train": train, "data__holdout": 0, "steps": 3}
    first = settings | {"data__class_names": labels[:4]}
    workspace.train("whole", **first)
    workspace.train(callbacks=[StopAfter(1)], **first)
    workspace.train(**settings, data__max_length=None)
    assert workspace.series() == pytest.approx(workspace.series("whole"))
