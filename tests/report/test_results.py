"""Scorecards and fine-tunings in a report."""

import json
import statistics

import pytest

import pretrain
from pretrain.main import main
from tests.report.test_report import HOSTILE, Page, as_json, line, write_run
from tests.support.workspace import ROOT


def cell(mean, std=0.01, random=None, **more):
    seeds = {"1": mean - 0.007, "2": mean + 0.007} if mean else {}
    stored = {"state": "finished", "mean": mean, "std": std, "seeds": seeds, "lr": 3e-4, "lr_at_edge": False}
    stored |= {"lr_search": {"0.0001": 0.123, "0.0003": 0.456, "0.001": None}, "error": None}
    return stored | {"random": random, "gain": mean - random["mean"] if mean and random else None} | more


def write_scorecard(folder, models, steps=None, **more):
    tasks = {task: {"metric": "accuracy"} for task in next(iter(models.values()))}
    folder.mkdir()
    stored = {"format": 1, "split": "test", "tasks": tasks, "models": models, "steps": steps or {}} | more
    (folder / "scorecard.json").write_text(json.dumps(stored))
    return str(folder)


def report(tmp_path, capsys, *folders):
    """What the command prints, and its page."""
    capsys.readouterr()
    assert main(["report", *map(str, folders), "--output", str(tmp_path / "page.html")]) == 0
    return capsys.readouterr().out, Page(tmp_path / "page.html")


def test_a_scorecard_has_spreads_baselines_gains_rates_and_what_went_wrong(tmp_path, capsys):
    zero_shot = cell(0.58, None, seeds={}, lr=None, lr_search={})
    failed = cell(None, None, cell(0.2), state="failed", error="The loss\nis not finite.")
    models = {
        "runs/small": {"intents": cell(0.61, 0.012, cell(0.49, 0.008)), "blimp": zero_shot},
        "runs/large": {
            "intents": cell(0.66, 0.02, cell(0.7), lr_at_edge=True),
            "blimp": cell(None, state="unfinished"),
        },
        "runs/broken": {"intents": failed, "blimp": zero_shot | {"mean": None}},
    }
    folder = write_scorecard(tmp_path / "card", models)
    printed, page = report(tmp_path, capsys, folder)
    assert page.rows[1:7] == [
        ["small", "61.0 ± 1.2 (+12.0) lr 0.0003", "58.0"],
        ["random weights", "49.0 ± 0.8 lr 0.0003", ""],
        ["large", "66.0 ± 2.0 (-4.0) lr 0.0003 *", "unfinished"],
        ["random weights", "70.0 ± 1.0 lr 0.0003", ""],
        ["broken", "failed", "-"],
        ["random weights", "20.0 ± 1.0 lr 0.0003", ""],
    ]
    assert ["small", "intents", "1: 60.3 2: 61.7", "0.0001: 12.3 0.0003: 45.6 0.001: -"] in page.rows
    assert printed.splitlines()[2].split() == "small 61.0 ± 1.2 (+12.0) 58.0".split()
    for text in (printed, page.text):
        assert "broken failed on intents: The loss is not finite." in text and "on the test data" in text
        assert "large: the best learning rate is the lowest or highest tried on intents (0.0003)" in text
    assert as_json(capsys, folder)["scorecards"][0]["models"] == models


def test_the_checkpoints_of_a_run_share_a_baseline_and_get_a_curve(tmp_path, capsys):
    means = {400: 0.7, 100: 0.5, 200: 0.6}
    steps = {f"runs/a/checkpoints/step-{step}": step for step in means}
    models = {name: {"intents": cell(means[step], 0.05, cell(0.4))} for name, step in steps.items()}
    _, page = report(tmp_path, capsys, write_scorecard(tmp_path / "card", models, steps))
    assert [row[0] for row in page.rows[1:5]] == ["a, step 400", "a, step 100", "a, step 200", "random weights"]
    shapes = page.charts["intents, accuracy by steps"]
    ((x100, y50), (x200, y60), (x400, y70)), ((_, y40), _) = shapes["polyline"]
    assert x400 - x200 == pytest.approx(2 * (x200 - x100), abs=0.3)
    assert y40 > y50 and [y50 - y60, y60 - y70] == pytest.approx([y40 - y50] * 2, abs=0.3)
    assert shapes["polygon"][0][0] == pytest.approx((x100, (y50 + y60) / 2), abs=0.3)


@pytest.mark.parametrize(("change", "message"), [({"format": 99}, "newer"), ({"tasks": {"other": {}}}, "is damaged")])
def test_a_scorecard_that_cannot_be_read_is_named(tmp_path, capsys, change, message):
    assert main(["report", write_scorecard(tmp_path / "card", {"m": {"t": cell(0.5)}}, **change), "--json"]) == 2
    assert message in (printed := capsys.readouterr().err) and "scorecard.json" in printed


@pytest.mark.slow
def test_a_fine_tuning_has_the_metrics_of_the_steps_that_it_exported(workspace, capsys):
    records = ({"text": text, "label": number % 2} for number, text in enumerate(workspace.documents))
    (labelled := workspace.folder / "labelled.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = {"data__train": labelled, "eval_every": 1, "checkpoint__keep_best": True, "optimizer__lr": 0.05}
    tuned = pretrain.finetune("bert-tiny", workspace.experiment("tuned", **settings), seeds=2, holdout=0.3)
    folder = workspace.folder / "tuned"
    last = {seed: workspace.series(f"tuned/seed-{seed}", "eval_loss")[-1] for seed in tuned["seeds"]}
    assert last != {seed: metrics["loss"] for seed, metrics in tuned["seeds"].items()}
    write_run(folder / "seed-10", [line(1), {"step": 1, "eval_loss": 2.0}])

    (found,) = as_json(capsys, str(folder))["finetunings"]
    assert found["seeds"] == {str(seed): metrics for seed, metrics in tuned["seeds"].items()}
    assert (found["mean"], found["std"], found["unfinished_seeds"]) == (tuned["mean"], tuned["std"], [10])
    printed, page = report(workspace.folder, capsys, folder)
    spread = statistics.stdev(metrics["loss"] for metrics in tuned["seeds"].values())
    assert [row[0] for row in page.rows[1:]] == ["seed 1", "seed 2", "seed 10", "mean", "std"]
    assert page.rows[-1][page.rows[0].index("loss")] == f"{spread:.4f}" and f"{spread:.4f}" in printed
    assert list(map(len, page.charts["eval_loss by steps"]["polyline"])) == [6, 6, 1]


def test_all_kinds_stand_side_by_side_and_users_text_stays_text(tmp_path, capsys):
    name = HOSTILE.replace("/", "")
    steps = {f"{name}/checkpoints/step-{step}": step for step in (1, 2)}
    models = {model: {name: cell(0.5, random=cell(0.4))} for model in steps}
    models["s3://me:hunter2@host"] = {name: cell(None, state="failed", error=HOSTILE)}
    card = write_scorecard(tmp_path / f"card{name}", models, steps)
    tuned, empty = tmp_path / f"tuned{name}", tmp_path / "empty"
    write_run(tuned / "seed-1", [line(1), *({"step": n, f"eval_{name}": 0.5} for n in (1, 2))])
    empty.mkdir()
    for folder in (tuned, empty):
        (folder / "finetune.json").write_text(json.dumps({"settings": {"model.name": json.dumps(HOSTILE)}}))
    run = write_run(tmp_path / "run", [line(1), *({"step": n, "minimal_pairs_accuracy": n / 4} for n in (0, 1))])
    released = ROOT / "tests/checkpoints/release_492b465/finetuned"

    printed, page = report(tmp_path, capsys, card, tuned, empty, released, run)
    assert not {"script", "img", "link", "iframe", "a"} & {tag for tag, _ in page.tags}
    assert not {"src", "href", "onerror"} & {name for _, attributes in page.tags for name in attributes}
    for text in (printed, page.text):
        assert HOSTILE.replace("\x1b", "\\x1b") in text and "\x1b" not in text and "hunter2" not in text
    assert "1 run, 3 fine-tunings, 1 scorecard" in page.text
    assert ["finetuned", "cls", "1 of 2", "-", "0.6786", "0.6250", "0.7692", "0.0000"] in page.rows
    assert len(page.charts["minimal_pairs_accuracy by steps"]["polyline"][0]) == 2 and "0.2500" in printed
