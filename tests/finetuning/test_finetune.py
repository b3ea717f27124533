import json

import numpy as np
import pytest
import transformers
from scipy import stats
from sklearn import metrics

from pretrain import UserError
from pretrain.build.data import load_data
from pretrain.commands import dispatch
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.finetuning.folder import claim
from pretrain.objectives.entity_tags import entities
from pretrain.objectives.task_metrics import entity_metrics
from tests.support.labelled import write_labelled
from tests.support.stages import data_of, inputs_of
from tests.support.workspace import PIECES, SHAPE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pretrained(module_workspace):
    return module_workspace.train("pretrained", steps=2).output


def finetune(workspace, capsys, model, task, *flags, test_seed=1):
    """The report, and the validation rows."""
    train, test = workspace.folder / "train.jsonl", workspace.folder / "test.jsonl"
    write_labelled(train, task)
    rows = write_labelled(test, task, 40, seed=test_seed)
    settings = [f"--data.train={train}", f"--data.eval={test}", f"--output={workspace.folder}/tuned", "--seeds=1"]
    settings += [f"--data.cache={workspace.folder}/cache", "--deepspeed={}", "--optimizer.lr=2e-2", "--steps=30"]
    capsys.readouterr()
    assert dispatch(["finetune", str(model), "--json", "--batch.sequences=16", *settings, *flags]) == 0
    return json.loads(capsys.readouterr().out), rows


def test_pairs_over_seeds_score_as_the_stock_pipeline_does(workspace, capsys, pretrained):
    report, rows = finetune(workspace, capsys, pretrained, "pairs", "--seeds=2")
    classify = transformers.pipeline("text-classification", report["model"], top_k=None)
    found = classify([{"text": row["text"], "text_pair": row["text_pair"]} for row in rows])
    true, guessed = [row["label"] for row in rows], [scores[0]["label"] for scores in found]
    chances = [s["score"] for scores, label in zip(found, true, strict=True) for s in scores if s["label"] == label]
    assert report["seeds"][str(report["best_seed"])] == pytest.approx(
        {
            "loss": -np.log(chances).mean(),
            "accuracy": metrics.accuracy_score(true, guessed),
            "f1": metrics.f1_score(true, guessed, pos_label="yes"),
            "matthews": metrics.matthews_corrcoef(true, guessed),
        },
        abs=1e-5,
    )
    losses = [metrics["loss"] for metrics in report["seeds"].values()]
    assert losses[0] != losses[1]
    assert (report["mean"]["loss"], report["std"]["loss"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))

    before = workspace.lines("tuned/seed-1")
    assert finetune(workspace, capsys, pretrained, "pairs", "--seeds=2")[0] == report
    assert workspace.lines("tuned/seed-1") == before
    with pytest.raises(UserError, match=r"optimizer.lr 0.02, which is now 0.5"):
        finetune(workspace, capsys, pretrained, "pairs", "--optimizer.lr=0.5")

    with pytest.raises(UserError, match=r"deepspeed.gradient_clipping null, which is now 0.1"):
        finetune(workspace, capsys, pretrained, "pairs", '--deepspeed={"gradient_clipping": 0.1}')
    with pytest.raises(UserError, match=r"the files of data.eval have changed"):
        finetune(workspace, capsys, pretrained, "pairs", test_seed=2)
    write_labelled(workspace.folder / "test.jsonl", "pairs", 40, seed=1)

    dispatch(["evaluate", str(workspace.folder / "tuned"), "--json"])
    expected = report["seeds"][str(report["best_seed"])] | {"predictions": 40}
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, abs=1e-5)


def test_regression_from_a_checkpoint_learns_and_scores_as_the_stock_pipeline_does(workspace, capsys, pretrained):
    report, rows = finetune(workspace, capsys, pretrained / "checkpoints/step-2", "regression")
    predict = transformers.pipeline("text-classification", report["model"])
    true, guessed = [row["label"] for row in rows], [one["score"] for one in predict([row["text"] for row in rows])]
    assert report["mean"]["loss"] == pytest.approx(metrics.mean_squared_error(true, guessed), abs=1e-5)
    assert report["mean"]["pearson"] == pytest.approx(stats.pearsonr(true, guessed).statistic, abs=1e-4)
    assert report["mean"]["spearman"] == pytest.approx(stats.spearmanr(true, guessed).statistic, abs=1e-2)  # ties
    assert report["mean"]["spearman"] > 0.5
    assert "accuracy" not in workspace.lines("tuned/seed-1")[0]


def test_tagging_from_random_weights_scores_as_the_stock_pipeline_does(workspace, capsys, pretrained):
    report, rows = finetune(workspace, capsys, pretrained / "model/config.json", "tagging", "--steps=4")
    log = (workspace.folder / "tuned/seed-1/train.log").read_text()
    assert "random weights" in log
    assert "learnt" not in log
    tag = transformers.pipeline("token-classification", report["model"], ignore_labels=[])
    guessed = [[word["entity"] for word in tag(" ".join(row["tokens"]))] for row in rows]
    true = [row["tags"] for row in rows]
    wanted, found = (
        {(n, *one) for n, tags in enumerate(side) for one in entities(tags, set())} for side in (true, guessed)
    )
    assert 0 < report["mean"]["f1"] < 1
    assert report["mean"]["f1"] == pytest.approx(2 * len(wanted & found) / (len(wanted) + len(found)))
    assert report["mean"]["accuracy"] == pytest.approx(np.mean(np.concatenate(true) == np.concatenate(guessed)))


def test_weights_that_changed_under_one_name_are_refused(workspace):
    output, experiment = workspace.folder / "tuned", workspace.experiment(model__name=workspace.folder)
    weights = workspace.folder / "model.safetensors"
    weights.write_text("first")
    output.mkdir()
    claim(output, experiment, DeepSpeedJson.read({}))
    (output / "seed-1").mkdir()
    weights.write_text("trained for longer")
    with pytest.raises(UserError, match=r"the files of model.name have changed"):
        claim(output, experiment, DeepSpeedJson.read({}))


def test_a_classifier_keeps_the_order_of_its_classes(workspace):
    write_labelled(workspace.corpus, "cls")
    config = workspace.folder / "config.json"
    transformers.BertConfig(**SHAPE, id2label={0: "yes", 1: "no"}).to_json_file(config)
    experiment = workspace.experiment(objective__name="cls")
    inputs = inputs_of(experiment, str(config))
    load_data(experiment, inputs)
    assert inputs.objective.classes == inputs.config.label2id == {"yes": 0, "no": 1}


def test_entities_are_counted_whole():
    tags = "B-A I-A B-A I-B O I-A I-A S-A B-A E-A I-A".split()
    spans = [("A", 0, 2), ("A", 2, 3), ("B", 3, 4), ("A", 5, 6), ("A", 6, 7), ("A", 7, 8), ("A", 8, 10), ("A", 10, 11)]
    assert entities(tags, starts={0, 6}) == set(spans)
    metrics = entity_metrics("B-A I-A O B-B O".split(), "B-A O O B-B B-A".split(), {0})
    assert metrics == pytest.approx({"precision": 1 / 3, "recall": 1 / 2, "f1": 0.4})


def test_a_long_sentence_keeps_every_tag_and_so_does_a_word_without_a_token(workspace):
    words, tags = ["ban", "\u200b", "den.kit", "bat", ".......", "kin"], ["B-X", "I-X", "I-X", "O", "B-Y", "O"]
    workspace.corpus.write_text(
        "".join(json.dumps({"tokens": w, "tags": t}) + "\n" for w, t in [([], []), (words, tags)])
    )
    experiment = workspace.experiment(objective__name="tagging", data__max_length=6, data__holdout=0)
    inputs = inputs_of(experiment)
    examples = load_data(experiment, inputs).train_examples
    built = [examples.build(index, 0) for index in range(len(examples))]
    firsts = [PIECES[token] for one in built for token in one.input_ids[one.targets["tags"].positions]]
    assert firsts == ["ban", "[UNK]", "den", "bat", ".", "kin"]
    labels, classes = inputs.objective.labels_of(built), inputs.objective.classes
    assert labels.tolist() == [classes[tag] for tag in tags]
    assert max(one.length for one in built) == 6
    labels[2] = classes["O"]  # in the second row, it ends the entity that began in the first
    assert inputs.objective.metrics(built, labels)["recall"] == 0.5


def test_inputs_are_those_that_a_byte_level_tokenizer_gives_the_exported_model(workspace):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", "a", "b", "Ġa", "Ġb"]
    tokenizer = transformers.RobertaTokenizer({p: n for n, p in enumerate(pieces)}, [("Ġ", "a"), ("Ġ", "b")])
    tokenizer.save_pretrained(workspace.folder / "bytes")
    rows = [{"text": "a b", "text_pair": "b ab", "label": n, "tokens": ["a", "ba"], "tags": [n, 0]} for n in (0, 1)]
    workspace.corpus.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for objective, texts in (("cls", ["a b", "b ab"]), ("tagging", ["a ba"])):
        settings = {"objective__name": objective, "tokenizer__name": workspace.folder / "bytes", "data__holdout": 0}
        example = data_of(workspace.experiment(**settings)).train_examples.build(0, 0)
        assert example.input_ids.tolist() == tokenizer(*texts)["input_ids"]
        assert example.second_segment is None


def test_cut_records_are_counted(workspace, capsys):
    rows = write_labelled(workspace.corpus, "pairs")
    workspace.train(objective__name="cls", data__max_length=12, data__holdout=0, steps=1)
    count = sum(len(f"{row['text']} {row['text_pair']}".split()) + 3 > 12 for row in rows)
    assert f"{count} of 64 records in {workspace.corpus} are cut" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("train", "test", "flags", "message"),
    [
        ("text,label\nban,yes\nbat,yes\n", "text,label\nban,no\n", [], "train.csv has only one label, 'yes'"),
        ("text,label\nban,0.5\nbat,0.5\n", "text,label\nban,1\n", [], "train.csv has only one label, '0.5'"),
        ("text,label\nban,yes\nbat,no\n", "text,label\nban,Yes\n", [], r"(?s)test.csv has .* 'Yes'.*'no', 'yes'"),
        ("text,label\nban,0\nbat,2\n", "text,label\nban,1\n", [], "test.csv has labels .* classes: '1'"),
        ("text,label\nban,0\nbat,1\n", "text,intent\nban,1\n", [], "test.csv, line 2: no field 'label'"),
        ("text,text_b,label\nban,a,0\nbat,b,1\n", "text,label\nban,1\n", [], "test.csv has no column with a second"),
        ("text,label\nban,0\nbat,1\n", "", ["--start.checkpoint=other"], "starts from MODEL"),
        ("text,label\nban,0\nbat,1\n", "", ["--data.text_column=query"], "no column 'query'"),
        ("text,label\nban,0\nbat,1\n", "", ["--objective.name=mlm"], "Use cls, multilabel, regression"),
        ("text,label\nban,0\nbat,1\n", "", ["--output=."], "is not a fine-tuning's"),
    ],
)
def test_a_file_that_cannot_be_learnt_is_refused(workspace, monkeypatch, train, test, flags, message):
    monkeypatch.chdir(workspace.folder)
    (workspace.folder / "train.csv").write_text(train)
    (workspace.folder / "test.csv").write_text(test)
    settings = ["--data.train=train.csv", "--data.eval=test.csv", "--output=out", "--data.cache=cache"]
    settings += ["--tokenizer.name=vocab.txt", f"--model.overrides={json.dumps(SHAPE)}"]
    with pytest.raises(UserError, match=message):
        dispatch(["finetune", "bert-tiny", *settings, *flags])
    assert not (workspace.folder / "out/seed-1").exists()
