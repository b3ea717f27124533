"""Proposals for a budget, at a speed that the tests choose. benchmarks/budget.py compares them with real time."""

import functools
import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import pretrain
from pretrain.config.config_file import settings_of
from pretrain.config.durations import token_count
from pretrain.config.parsing import experiment_from_text
from pretrain.config.phases import phases_of
from pretrain.engine.memory import estimates
from pretrain.main import main
from pretrain.planning import costs
from pretrain.planning.budget import fitting, references, timing
from pretrain.planning.budget.given import Given
from pretrain.planning.budget.point import Point
from pretrain.planning.budget.scaling import Limits, choose
from pretrain.planning.devices import GPUS
from pretrain.planning.machine import Machine
from pretrain.training.callbacks import evaluation
from tests.support.labelled import write_labelled
from tests.support.pairs import write_pairs
from tests.support.workspace import SHAPE

pytestmark = pytest.mark.slow

SHIPPED_POINTS = references.points
PLAIN = """
model: {name: modernbert-mini}
tokenizer: {vocab_size: 8192, lowercase: true}
data: {max_length: 64}
objective: {mask_rate: 0.4}
batch: {sequences: 32}
optimizer: {name: muon, lr: 2.0e-3, weight_decay: 0.3}
schedule: {name: wsd, warmup: 0.05, decay: 0.4}
steps: 4300
"""
PHASED = """
model: {name: modernbert-mini, overrides: {num_hidden_layers: 6, local_attention: 32}}
tokenizer: {vocab_size: 6000, character_coverage: 0.999}
data: {max_length: 48}
objective: {mask_rate: 0.4, final_mask_rate: 0.2}
batch: {tokens: 6144}
optimizer: {name: muon, lr: 4.0e-3}
schedule: {name: wsd, warmup: 0, decay: 0.8}
phases:
  - {name: causal, steps: 1000, objective: {name: lm}, schedule: {name: constant_with_warmup, warmup: 0.2}}
  - {name: masked, tokens: 24576000}
  - {name: long, steps: 500, data: {max_length: 96}, optimizer: {lr: 1.0e-3}}
"""


@functools.cache
def points_with(recipe):
    own = Point.of("own", experiment_from_text(recipe), "", is_ours=True)
    return [own, *(one for one in SHIPPED_POINTS() if not one.is_ours)]


@pytest.fixture(autouse=True)
def use_recipe(monkeypatch):
    """Stands in for the shipped recipes, whose values change with each search."""

    def use(recipe):
        monkeypatch.setattr(references, "points", lambda: points_with(recipe))
        return points_with(recipe)[0]

    use(PLAIN)
    return use


def chosen(flops, limits=None, **settings):
    return choose(Given.of(pretrain.Experiment(**settings)), flops, limits or Limits())


@pytest.fixture
def instant_host(monkeypatch):
    monkeypatch.setattr(costs, "host_seconds", lambda *_: (None, "The host is not timed."))


@pytest.fixture
def speed(monkeypatch, instant_host):
    """Sets the machine's FLOP/s. A start then takes 2 seconds and a checkpoint 1."""

    def set_to(flops):
        def time_steps(step, model, scratch):
            return timing.Timing(step.tokens * step.flops_per_token / flops, 2, 1)

        monkeypatch.setattr(timing, "time_steps", time_steps)
        monkeypatch.setattr(Machine, "peak_flops", lambda *_: 10 * flops)  # the estimate is far off

    return set_to


@pytest.fixture
def open_flags(workspace, monkeypatch):
    """An experiment that names only its data, by a relative path."""
    monkeypatch.chdir(workspace.folder)
    return ["--data.train=corpus.jsonl", "--data.cache=cache", "--device=cpu"]


def assert_same_phases(proposed, recipe):
    for ours, theirs in zip(phases_of(proposed), phases_of(recipe), strict=True):
        found, expected = settings_of(ours.experiment), settings_of(theirs.experiment)
        batch = expected["batch.tokens"] or expected["batch.sequences"] * expected["data.max_length"]
        assert (ours.name, found["batch.tokens"]) == (theirs.name, batch)
        assert found["steps"] == pytest.approx(expected["steps"] or token_count(expected["tokens"]) / batch, abs=1)
        for key, value in expected.items():
            is_tuned = key.startswith(("model.", "tokenizer.", "objective.", "optimizer.", "schedule.", "data.max_l"))
            is_count = key in ("schedule.warmup", "schedule.decay") and not isinstance(value, float)
            assert not is_tuned or value is None or is_count or found[key] == value, key


def at_own_compute(point):
    given = Given.of(pretrain.Experiment())
    choice = choose(given, point.flops, Limits())
    parts = [(one.share, one.changes) for one in choice.phases] or [(1, {})]
    steps = [round(point.tokens * share / (choice.settings | own)["batch.tokens"]) for share, own in parts]
    return fitting.experiment_of(given, choice, steps=steps)


@pytest.mark.parametrize("name", references.RECIPES)
def test_a_recipe_is_proposed_at_its_own_compute(name, monkeypatch):
    monkeypatch.setattr(references, "points", SHIPPED_POINTS)
    assert_same_phases(at_own_compute(Point.of_recipe(name)), pretrain.load_experiment(name))


def test_a_recipe_with_phases_is_reproduced_scaled_and_gives_way_to_the_user(use_recipe):
    point = use_recipe(PHASED)
    assert_same_phases(at_own_compute(point), experiment_from_text(PHASED))
    larger = chosen(20 * point.flops)
    assert larger.shape.size > point.shape.size and larger.settings["model.overrides"]["local_attention"] == 32
    assert larger.phases[-1].changes["data.max_length"] == 2 * larger.settings["data.max_length"]
    assert larger.phases[-1].changes["optimizer.lr"] == pytest.approx(larger.settings["optimizer.lr"] / 4, rel=0.01)
    own_length = chosen(point.flops, data={"max_length": 32})
    assert not own_length.phases and own_length.settings["schedule.warmup"] > 0


def test_the_published_point_is_that_of_the_shipped_recipe():
    point = next(one for one in references.points() if one.name == "ModernBERT-base")
    recipe = Point.of_recipe("modernbert")
    assert point.tokens == recipe.tokens
    for key in recipe.settings:
        if key.startswith(("optimizer.", "objective.", "data.", "batch.tokens", "model.name")):
            assert point.settings[key] == recipe.settings[key], key


def test_more_compute_never_means_a_smaller_model_or_batch_nor_a_rate_of_another_optimizer():
    choices = [chosen(10.0**power) for power in range(11, 24)]
    for less, more in itertools.pairwise(choices):
        assert less.shape.size <= more.shape.size
        assert all(less.settings[key] <= more.settings[key] for key in ("batch.tokens", "tokenizer.vocab_size"))
    assert (choices[0].shape, choices[-1].shape) == (references.ladder()[0], references.ladder()[-1])
    assert {one.settings["optimizer.name"] for one in choices} == {"muon", "adamw", "stable_adamw"}
    assert all(one.settings["optimizer.lr"] <= 1e-3 for one in choices if one.settings["optimizer.name"] == "adamw")
    assert chosen(references.points()[0].flops, optimizer={"name": "adamw"}).settings["optimizer.lr"] == 1e-3
    assert "optimizer.lr" not in chosen(1e15, optimizer={"name": "lamb"}).settings
    assert chosen(1e15, optimizer={"lr": 1e-4}).settings["optimizer.name"] == "adamw"  # the rate was meant for it


def test_a_small_batch_gets_a_lower_learning_rate():
    flops = next(one.flops for one in references.points() if one.name == "Cramming")
    rates = [chosen(flops, batch={"sequences": size}).settings["optimizer.lr"] for size in (4096, 256)]
    assert rates == [1e-3, 2.5e-4]


def test_little_text_or_memory_calls_for_a_smaller_model():
    sizes = [chosen(1e19, Limits(corpus_tokens=tokens)).shape.size for tokens in (1e5, 1e7, 1e10)]
    assert sizes[0] < sizes[1] < sizes[2] == chosen(1e19).shape.size
    assert chosen(1e19, Limits(largest_size=2e7)).shape.size <= 2e7


def test_what_the_user_has_decided_is_not_proposed():
    settings = {"tokenizer": {"name": "vocab.txt"}, "objective": {"masking": "span"}, "schedule": {"warmup": 10}}
    proposed = chosen(1e15, **settings, deepspeed={"train_batch_size": 16}).settings
    assert not [key for key in proposed if key.startswith(("tokenizer.", "objective.", "schedule.", "batch.tokens"))]
    continued = chosen(1e15, Limits(own_token_flops=1e8), model={"name": "some/model"}).settings
    assert set(continued) == {"batch.tokens", "data.max_length"}


def test_the_written_experiment_trains_from_another_folder(workspace, open_flags, speed, capsys, monkeypatch):
    speed(2e9)
    Path("budget.yaml").write_text("mine")
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    flags = [*open_flags, "--output=run", "--epochs=3", "--objective.mask_rate=0.15", "--batch.sequences=2"]
    assert main(["plan", *flags, "--data.max_length=16", "--budget", "14s", "--json"]) == 2
    assert "too short for even 50 steps" in capsys.readouterr().err
    assert main(["plan", *flags, "--data.max_length=16", "--budget", "16s"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "replaces your epochs: 3" in text and "extrapolated below" in text and "--config budget-2.yaml" in text
    assert Path("budget.yaml").read_text() == "mine" and not Path("budget-3.yaml").exists()
    monkeypatch.chdir(workspace.folder / "run")
    experiment = pretrain.load_experiment(workspace.folder / "budget-2.yaml")
    assert (experiment.objective.mask_rate, experiment.batch.sequences, experiment.epochs) == (0.15, 2, None)
    result, steps = pretrain.train(experiment), sum(phase.experiment.steps for phase in phases_of(experiment))
    assert result.finished and result.step == steps >= 50 and result.output == workspace.folder / "run-2"


def test_the_run_fills_the_budget_at_the_timed_speed(workspace, speed):
    speed(1e7)
    phases = [{"name": "short", "steps": 30}, {"name": "long", "steps": 10, "data": {"max_length": 32}}]
    experiment = workspace.experiment(steps=None, phases=phases, eval_every=50, checkpoint__every=100)
    plans = [pretrain.plan(experiment, budget=budget) for budget in ("3 minutes", "6m")]
    for plan, seconds in zip(plans, (180, 360), strict=True):
        short, long = (phase["steps"] for phase in plan["experiment"]["phases"])
        assert short / long == pytest.approx(3, rel=0.05)
        training = sum(one["steps"] * one["tokens_per_step"] * one["flops_per_token"] for one in plan["phases"]) / 1e7
        saving = short // 100 + long // 100 + 2
        assert 0.85 * seconds < 10 + 2 * 2 + training + saving < 0.9 * seconds
        assert plan["budget"]["time"]["evaluating"] > 0 and plan["budget"]["file"] is None
    assert plans[1]["steps"] > 2 * plans[0]["steps"]
    assert pretrain.Experiment(**plans[0]["experiment"]).model.overrides == experiment.model.overrides


def test_real_steps_are_timed_and_a_trained_model_is_continued_for_100_epochs(workspace):
    model = workspace.train("first", steps=1).output / "model"
    json_file = {"train_batch_size": 4, "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}}
    settings = {"model__name": model, "model__overrides": {}, "batch__sequences": None, "optimizer__lr": None}
    plan = pretrain.plan(workspace.experiment(**settings, deepspeed=json_file), budget="300 days")
    assert plan["budget"]["is_timed"] and plan["epochs"] == pytest.approx(100, rel=0.02)
    assert plan["experiment"]["optimizer"]["lr"] == 1e-4 and plan["experiment"]["batch"] == {"sequences": 4}
    assert "ends before the budget" in " ".join(plan["budget"]["basis"]) and not (workspace.folder / "run").exists()


def test_a_causal_phase_a_probe_and_minimal_pairs_are_timed(workspace, monkeypatch):
    monkeypatch.setattr(timing, "_MOST_STEPS", 4)
    scored = []
    for name in ("probe_accuracy", "pair_metrics"):
        monkeypatch.setattr(evaluation, name, noting(getattr(evaluation, name), scored))
    write_labelled(probe := workspace.folder / "probe.jsonl", "cls")
    pairs = write_pairs(workspace.folder / "pairs.jsonl", 4)
    pairs.write_bytes(pairs.read_bytes() + '{"good": "é ban", "bad": "é bat"}\n{broken\n'.encode("latin-1"))
    data = {"data__probe": probe, "data__minimal_pairs": pairs, "data__encoding": "latin-1"}
    phases = [{"name": "causal", "steps": 1, "objective": {"name": "lm"}}, {"name": "masked", "steps": 3}]
    model = {"model__name": "modernbert-tiny", "model__overrides": SHAPE}
    settings = {"data__skip_bad_records": True, "eval_every": 100, "steps": None, "phases": phases}
    plan = pretrain.plan(workspace.experiment(**data, **model, **settings), budget="1 hour")
    assert [phase["objective"] for phase in plan["phases"]] == ["lm", "mlm"] and plan["budget"]["is_timed"]
    assert set(scored) == {"probe_accuracy", "pair_metrics"}


def noting(function, calls):
    return lambda *arguments: calls.append(function.__name__) or function(*arguments)


def test_each_evaluation_is_charged_for_the_minimal_pairs(workspace, speed):
    speed(1e7)
    pairs = {"data__minimal_pairs": write_pairs(workspace.folder / "pairs.jsonl", 4)}
    plan = pretrain.plan(workspace.experiment(**pairs, eval_every=20, data__holdout=0), budget="3m")
    assert plan["budget"]["time"]["evaluating"] == plan["steps"] // 20 + 2 > 4


def test_a_model_that_does_not_fit_gets_a_leaner_layout_then_a_smaller_shape(workspace, instant_host, monkeypatch):
    def proposed(**settings):
        data = {"train": "elsewhere", "cache": str(workspace.folder / "cache")}
        experiment = pretrain.Experiment(data=data, tokenizer={"name": str(workspace.vocabulary)}, **settings)
        return pretrain.plan(experiment, gpus=8, gpu="a100", peak_share=3e-4, budget="10m")

    monkeypatch.setattr(estimates, "peak_bytes", lambda activations, state, tokens: state.tensor_bytes)
    monkeypatch.setitem(GPUS, "a100", replace(GPUS["a100"], gigabytes=0.014))  # too little for ZeRO-1, the default
    lean, smaller = proposed(), proposed(deepspeed="zero0")
    assert lean["fits"] and "To fit in memory" in " ".join(lean["budget"]["basis"])
    assert f"zero{lean['stage']}" in lean["experiment"]["deepspeed"] and lean["stage"] > 1
    assert smaller["fits"] and smaller["stage"] == 0 and smaller["parameters"] < 2e6 < lean["parameters"]
    assert "A larger model would not fit" in " ".join(smaller["budget"]["basis"])
    with pytest.raises(pretrain.UserError, match="does not fit in the memory"):
        proposed(deepspeed="zero0", model={"name": "ettin-17m"})


def test_gpus_are_planned_on_paper(open_flags, instant_host, capsys):
    flags = [*open_flags[1:2], "--data.train=elsewhere", "--gpus=2", "--gpu=t4", "--write=big.yaml", "--json"]
    assert main(["plan", *flags, "--budget=5m"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["experiment"] == yaml.safe_load(Path("big.yaml").read_text())
    assert plan["fits"] and plan["seconds"] + 120 < plan["budget"]["planned_seconds"] == pytest.approx(270, rel=0.01)
    assert not plan["budget"]["is_timed"] and "never measured a GPU" in " ".join(plan["budget"]["basis"])
    assert [one["origin"] for one in plan["budget"]["references"] if one["is_used"]] == ["measured", "published"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget=8"], "is not a time"),
        (["--budget=2B tokens"], "is not a time"),
        (["--budget=0 hours"], "above 0"),
        (["--budget=1h", "--objective.name=cls"], "labelled records"),
        (["--budget=1h", "--objective.name=t5"], "Name a model"),
        (["--budget=1h", "--write=corpus.jsonl"], "exists"),
        (["--write=new.yaml"], "without --budget"),
        (["--budget=1h", "--gpu=t4", "--model.name=bert-tiny", "--schedule.warmup=3B tokens"], "as a fraction"),
    ],
)
def test_mistakes_are_named(open_flags, capsys, flags, message):
    assert main(["plan", *open_flags, *flags]) == 2
    assert message in capsys.readouterr().err and not list(Path().glob("*.yaml"))
