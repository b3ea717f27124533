import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

import pretrain
from pretrain import UserError
from pretrain.commands import dispatch
from pretrain.scorecards.kinds import finetuning
from tests.support.labelled import records, write_labelled
from tests.support.pairs import write_pairs
from tests.support.processes import Job
from tests.support.questions import make_questions, write_rows

pytestmark = pytest.mark.slow

TRAINING = {"steps": 8, "batch": {"sequences": 16}, "deepspeed": {}, "device": "cpu"}
FILES = {"train": "train.jsonl", "validation": "valid.jsonl", "test": "test.jsonl"}


@pytest.fixture(scope="module")
def pretrained(module_workspace):
    return str(module_workspace.train("pretrained", steps=2, checkpoint__every=1).output)


@pytest.fixture
def trained(monkeypatch):
    """The names of the runs that are trained, in order."""
    names, train = [], finetuning.train_trial
    monkeypatch.setattr(finetuning, "train_trial", lambda trial: names.append(trial.entry) or train(trial))
    return names


def write_suite(workspace, tasks=None, objective="regression", **settings):
    """A regression by default, since no two runs get the same correlation by chance."""
    for seed, name in enumerate(FILES.values()):
        if not (workspace.folder / name).exists():
            write_labelled(workspace.folder / name, objective, 48, seed)
    suite = TRAINING | {"seeds": 1, "learning_rates": [1e-2], "data.cache": "cache"} | settings
    (workspace.folder / "suite.yaml").write_text(yaml.safe_dump(suite | {"tasks": tasks or {"task": FILES}}))
    return workspace.folder / "suite.yaml"


def score(workspace, models, baseline=False, output="card", **arguments):
    suite, output = workspace.folder / "suite.yaml", workspace.folder / output
    return pretrain.scorecard(models, suite, output, baseline=baseline, **arguments)["models"]


def weights_in(folder):
    return sorted(file.parents[1].name for file in folder.rglob("*.safetensors"))


def finetune(workspace, model, lr, seed=1):
    """The validation metrics and the test metrics of the two commands."""
    experiment = pretrain.Experiment(**TRAINING, seed=seed, optimizer={"lr": lr})
    train, validation, test = (str(workspace.folder / name) for name in FILES.values())
    experiment.data = {"train": train, "eval": validation, "cache": str(workspace.folder / "cache")}
    report = pretrain.finetune(model, experiment, output=workspace.folder / "tuned", seeds=1)
    return report["mean"], pretrain.evaluate(report["model"], pretrain.Experiment(device="cpu"), eval_data=test)


def test_a_seed_scores_as_finetune_and_evaluate_do(workspace, pretrained, capsys, trained):
    suite, output = write_suite(workspace, seeds=2, learning_rates=[1e-2, 1e30]), workspace.folder / "card"
    assert dispatch(["scorecard", pretrained, f"--suite={suite}", f"--output={output}", "--no_baseline", "--json"]) == 0
    card = json.loads(capsys.readouterr().out)
    result = card["models"][pretrained]["task"]
    assert trained == ["lr-0.01-seed-1", "lr-1e+30-seed-1", "lr-0.01-seed-2"]
    assert (result["lr"], result["lr_search"]["1e+30"], result["lr_at_edge"]) == (1e-2, None, True)
    validation, test = finetune(workspace, pretrained, 1e-2, seed=2)
    assert (result["validation"]["seeds"]["2"], result["seeds"]["2"]) == (validation["spearman"], test["spearman"])
    scores = list(result["seeds"].values())
    assert scores[0] != scores[1]
    assert (result["mean"], result["std"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    assert json.loads((output / "scorecard.json").read_text()) == card
    assert f"{100 * result['mean']:.1f}" in (output / "report.html").read_text()
    assert not weights_in(output)


def test_the_test_file_is_scored_later_and_cannot_change_the_rate(workspace, pretrained, trained):
    write_suite(workspace, objective="cls", learning_rates=[1e-6, 1e-2], steps=24)
    test = workspace.folder / "test.jsonl"
    test.unlink()
    chosen = score(workspace, pretrained, split="validation")[pretrained]["task"]
    assert chosen["mean"] == chosen["lr_search"]["0.01"] > chosen["lr_search"]["1e-06"]
    assert weights_in(workspace.folder / "card") == ["lr-0.01-seed-1"]

    rows = write_labelled(test, "cls", 48, seed=2)
    tested = score(workspace, pretrained)[pretrained]["task"]
    assert len(trained) == 2
    assert tested["validation"]["mean"] == chosen["mean"]
    assert tested["mean"] > 0.9

    # With these labels, the worse rate would win on the test file.
    swapped = {"yes": "no", "no": "yes"}
    test.write_text("".join(json.dumps(row | {"label": swapped[row["label"]]}) + "\n" for row in rows))
    for output in ("card", "afresh"):
        opposite = score(workspace, pretrained, output=output)[pretrained]["task"]
        assert (opposite["lr"], opposite["lr_search"]) == (1e-2, chosen["lr_search"])
        assert opposite["mean"] == pytest.approx(1 - tested["mean"])


@pytest.mark.parametrize(
    ("objective", "metric", "draw"),
    [
        ("qa", "exact_match", "max_examples"),
        ("multilabel", "macro_f1", "examples_per_class"),
        ("tagging", "recall", "max_examples"),
    ],
)
def test_each_task_is_tested_on_all_records_by_the_named_metric(workspace, pretrained, objective, metric, draw):
    for seed, name in enumerate(FILES.values()):
        if objective == "qa":
            write_rows(workspace.folder / name, make_questions(2, seed))
        elif objective == "multilabel":
            rows = [{"text": " ".join(one), "labels": sorted(set(one))} for one, _ in records(48, seed)]
            write_rows(workspace.folder / name, rows)
    write_suite(workspace, {"task": FILES | {"metric": metric, draw: 8}}, objective, steps=2)
    trials = workspace.folder / "card" / score(workspace, pretrained, split="validation")[pretrained]["task"]["trials"]
    model, test = trials / "lr-0.01-seed-1/model", str(workspace.folder / "test.jsonl")
    expected = pretrain.evaluate(shutil.copytree(model, workspace.folder / "alone"), eval_data=test)
    assert score(workspace, pretrained)[pretrained]["task"]["mean"] == pytest.approx(expected[metric])
    assert list(json.loads((trials / "scores.json").read_text())["scores"].values())[-1] == pytest.approx(expected)


def test_only_new_or_changed_work_is_done(workspace, pretrained, trained):
    write_suite(workspace)
    copy = shutil.copytree(f"{pretrained}/model", workspace.folder / "copy")

    def trains(models=(copy,), **arguments):
        trained.clear()
        score(workspace, models, split="validation", **arguments)
        return trained

    assert trains() == ["lr-0.01-seed-1"]
    assert trains([copy, pretrained], seeds=2, settings={"log_every": 3}) == ["lr-0.01-seed-2"]
    assert trains(settings={"optimizer.weight_decay": 0.5}) == ["lr-0.01-seed-1"]
    write_labelled(workspace.folder / "valid.jsonl", "regression", 48, seed=7)
    assert trains() == ["lr-0.01-seed-1"]
    other = workspace.train("other", steps=1).output
    shutil.copyfile(f"{other}/model/model.safetensors", copy / "model.safetensors")
    assert trains() == ["lr-0.01-seed-1"]
    assert weights_in(workspace.folder / "card") == ["lr-0.01-seed-1"]


def test_checkpoints_share_a_baseline_that_has_random_weights(workspace, pretrained, trained):
    write_suite(workspace, learning_rates=[1e-9])
    models = score(workspace, pretrained, baseline=True, checkpoints=True, split="validation")
    assert list(models) == [f"{pretrained}/checkpoints/step-{step}" for step in (1, 2)]
    first, last = (tasks["task"] for tasks in models.values())
    assert len(trained) == 3
    assert first["random"] == last["random"]
    assert last["gain"] == last["mean"] - last["random"]["mean"]
    assert last["random"]["mean"] == finetune(workspace, f"{pretrained}/model/config.json", 1e-9)[0]["spearman"]

    def embeddings(folder):
        return load_file(next(folder.rglob("model.safetensors")))["bert.embeddings.word_embeddings.weight"]

    start = load_file(f"{pretrained}/model/model.safetensors")["bert.embeddings.word_embeddings.weight"]
    own, random = (embeddings(workspace.folder / "card" / one["trials"]) for one in (last, last["random"]))
    assert torch.allclose(own, start, atol=1e-6)
    assert random.shape == start.shape
    assert not torch.allclose(random, start, atol=1e-3)


def test_minimal_pairs_are_divided_and_a_failing_task_loses_no_other(workspace, pretrained, capsys):
    pairs = workspace.folder / "pairs.jsonl"
    rows = [{"sentence_good": " ".join(one), "sentence_bad": " ".join(other)} for one, other in records(40, 0)]
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = {"diverging": FILES | {"learning_rates": [1e30]}, "pairs": {"minimal_pairs": pairs.name}}
    tasks["pairs"]["validation_pairs"] = 11
    suite, output = write_suite(workspace, tasks), workspace.folder / "card"
    score(workspace, pretrained, split="validation")
    assert dispatch(["scorecard", pretrained, f"--suite={suite}", f"--output={output}"]) == 1
    assert "failed on diverging: It diverged at each learning rate" in capsys.readouterr().out
    result = json.loads((output / "scorecard.json").read_text())["models"][pretrained]["pairs"]
    for found, part in ((result["validation"], {"pairs_per_set": 11}), (result, {"skip_pairs": 11})):
        expected = pretrain.evaluate(f"{pretrained}/model", minimal_pairs=str(pairs), sample_bytes=0, **part)
        assert found["mean"] == expected["minimal_pairs"]["accuracy"]
    assert result["random"]["state"] == "finished"


def test_a_model_without_the_head_fails_the_pairs_before_any_training(workspace, pretrained, monkeypatch):
    headless = shutil.copytree(f"{pretrained}/model", workspace.folder / "headless")
    transformers.AutoModel.from_pretrained(headless).save_pretrained(headless)
    pairs = write_pairs(workspace.folder / "pairs.jsonl", 3)
    write_suite(workspace, {"a": FILES, "b": {"minimal_pairs": pairs.name}})
    file, cards, train = workspace.folder / "card/scorecard.json", [], finetuning.train_trial
    monkeypatch.setattr(finetuning, "train_trial", lambda trial: cards.append(file.read_text()) or train(trial))
    results = score(workspace, headless)[str(headless)]
    assert results["a"]["state"] == "finished"
    assert "has no head for mlm" in results["b"]["error"]
    assert json.loads(cards[0])["models"][str(headless)]["b"] == results["b"]


def test_pairs_without_finite_scores_fail(workspace, pretrained):
    broken = shutil.copytree(f"{pretrained}/model", workspace.folder / "broken")
    model = transformers.AutoModelForMaskedLM.from_pretrained(broken)
    torch.nn.init.constant_(model.bert.embeddings.position_embeddings.weight[20], math.nan)
    model.save_pretrained(broken)
    pairs = write_pairs(workspace.folder / "pairs.jsonl", 1, [("ban", "ban " * 20)])
    write_suite(workspace, {"pairs": {"minimal_pairs": pairs.name}})
    result = score(workspace, broken)[str(broken)]["pairs"]
    assert result["state"] == "failed" and "not finite" in result["error"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test": "other_labels.jsonl"}, r"second, .*maybe"),
        ({"test": "valid.jsonl"}, "Task second: a file of `test` is also"),
        ({"validation": "absent.jsonl"}, "Task second: .*absent.jsonl does not exist"),
        ({"validation": "t*.jsonl"}, "`validation` names the files of several splits"),
        ({"metric": "mathews"}, "Did you mean matthews"),
    ],
)
def test_mistakes_are_found_before_any_training(workspace, pretrained, trained, change, message):
    (workspace.folder / "other_labels.jsonl").write_text('{"text": "ban", "label": "maybe"}\n')
    write_suite(workspace, {"first": FILES, "second": FILES | change}, "cls")
    with pytest.raises(UserError, match=message):
        score(workspace, pretrained)
    assert not trained


def test_another_programs_folder_is_left_alone(workspace, pretrained):
    write_suite(workspace)
    (workspace.folder / "card/scratch").mkdir(parents=True)
    (workspace.folder / "card/scorecard.json").write_text("{}")
    with pytest.raises(UserError, match="not a scorecard of pretrain"):
        score(workspace, pretrained)
    assert (workspace.folder / "card/scratch").is_dir()


@pytest.mark.integration
def test_two_ranks_resume_after_a_kill(workspace, pretrained):
    suite, output = write_suite(workspace, learning_rates=[0.01, 0.02]), workspace.folder / "card"
    arguments = ["scorecard", pretrained, f"--suite={suite}", f"--output={output}", "--no_baseline"]
    job = Job(workspace.folder, arguments, ranks=2)
    job.wait_for(lambda: any(output.glob("trials/*/lr-0.02-seed-1/metrics.jsonl")))
    assert job.kill() == [-9, -9], job.output
    assert "lr 0.01, seed 1." in job.output
    job = Job(workspace.folder, arguments, ranks=2)
    assert job.statuses() == [0, 0], job.output
    assert "lr 0.01, seed 1." not in job.output
    resumed = json.loads((output / "scorecard.json").read_text())["models"][pretrained]["task"]
    whole = score(workspace, pretrained, output="whole")[pretrained]["task"]
    assert resumed["lr_search"] == pytest.approx(whole["lr_search"], abs=1e-5)
    assert resumed["seeds"] == pytest.approx(whole["seeds"], abs=1e-5)
    assert not weights_in(output)
