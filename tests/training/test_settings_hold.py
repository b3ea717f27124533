"""A run does what its settings say, and its metrics tell what it did."""

import json
import statistics

import pytest
import torch

import pretrain
from pretrain import UserError, distributed
from pretrain.build.job import check_experiment
from pretrain.build.settings import resolve
from pretrain.config.config_file import config_text, settings_of
from pretrain.config.durations import Duration
from pretrain.engine.deepspeed_import import load_deepspeed
from pretrain.engine.engine import Scores
from pretrain.training.mean_losses import MeanLosses
from tests.support.faults import spoiled
from tests.support.workspace import SHAPE, StopAfter, engine_json

pytestmark = pytest.mark.slow


def resolved(workspace, **settings):
    return resolve(workspace.experiment(**settings), distributed.join("cpu")).experiment


class StopAtCheckpoint(pretrain.Callback):
    has_saved = False

    def on_checkpoint(self, location):
        self.has_saved = True

    def should_stop(self):
        return self.has_saved


def test_each_loss_is_the_mean_since_the_last_line_across_a_resume(workspace):
    settings = {"objective__name": "bert", "steps": 10, "checkpoint__every": 2, "checkpoint__background": False}
    workspace.train("every", **settings)
    workspace.train("whole", log_every=7, **settings)
    assert 0 < workspace.train(log_every=7, callbacks=[StopAtCheckpoint()], **settings).step < 7
    workspace.train(log_every=7, **settings)
    for key in ("loss", "mlm_loss", "nsp_loss"):
        each = workspace.series("every", key)
        assert workspace.series(key=key) == pytest.approx([statistics.mean(each[:7]), statistics.mean(each[7:])])
        assert workspace.series(key=key) == workspace.series("whole", key)


def test_the_mean_leaves_out_what_was_rolled_back(workspace):
    settings = {"steps": 28, "guard__spike": 2.0, "checkpoint__every": 11}
    with spoiled("spike", positions=[24 * 8]):
        workspace.train("every", **settings)
        workspace.train(log_every=4, **settings)
    assert "Back to step 22" in (workspace.folder / "run/train.log").read_text()
    each = workspace.series("every")
    assert workspace.series() == pytest.approx([statistics.mean(each[at : at + 4]) for at in range(0, 28, 4)])


def test_the_mean_leaves_out_steps_without_a_loss():
    means = MeanLosses()
    for sums, counts in [([4, 3], [2, 1]), ([float("nan"), 1], [1, 1]), ([4, 0], [1, 0]), ([0, 0], [0, 0])]:
        means.add(Scores(["a", "b"], [1, 1], sums, [0, 0], counts))
    assert MeanLosses.restored(json.loads(json.dumps(means.state()))).take() == {"loss": 4.5, "a_loss": 3, "b_loss": 3}


def test_overflows_do_not_use_up_the_warm_up(workspace):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 6}}
    fp16 = engine_json(1) | {"fp16": {"enabled": True, "initial_scale_power": 32}}
    settings = {"steps": 26, "optimizer__lr": 0.01, "batch__sequences": 2}
    workspace.train(deepspeed=fp16 | {"scheduler": scheduler}, callbacks=[StopAfter(9)], **settings)
    workspace.train(deepspeed=fp16 | {"scheduler": scheduler}, **settings)
    workspace.train("ours", deepspeed=fp16, schedule__name="constant_with_warmup", schedule__warmup=4, **settings)
    assert workspace.series(key="skipped_steps")[-1] > 10
    assert "jumps" not in (workspace.folder / "run/train.log").read_text()

    entries = {"train_batch_size": 1, "optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
    deepspeed = load_deepspeed(distributed.join("cpu").device)
    engine, *_ = deepspeed.initialize(model=torch.nn.Linear(1, 1), config=entries | {"scheduler": scheduler})
    theirs = []
    for _ in range(7):
        theirs.append(engine.get_lr()[0])
        engine.backward(engine(torch.ones(1)).sum())
        engine.step()
    for name, expected in (("run", theirs), ("ours", [0, 0.0025, 0.005, 0.0075, 0.01, 0.01])):
        applied = [line["lr"] for line in workspace.lines(name) if line["grad_norm"] is not None]
        assert applied[: len(expected)] == pytest.approx(expected)


def test_numbers_in_quotes_reach_the_model_and_the_engine_as_numbers(workspace):
    overrides = SHAPE | {"hidden_size": "8", "intermediate_size": 1e1, "id2label": {"0": "no", "1": "1"}}
    entries = {"train_batch_size": "Auto", "optimizer": {"type": "SGD", "params": {"lr": "1e-2"}}}
    output = workspace.train(steps=1, model__overrides=overrides, deepspeed=entries, optimizer__lr=None).output
    config = json.loads((output / "model/config.json").read_text())
    assert (config["hidden_size"], config["intermediate_size"], config["id2label"]) == (8, 10, {"0": "no", "1": "1"})
    assert pretrain.load_experiment(output / "config.yaml").optimizer.lr == 0.01


def test_the_largest_number_of_steps_trains_and_stops(workspace):
    assert workspace.train(steps=10**12, callbacks=[StopAfter(2)]).step == 2


def test_a_model_beyond_the_hosts_memory_is_refused_before_it_is_built(workspace):
    sizes = {"hidden_size": 2**16, "intermediate_size": 2**20, "num_hidden_layers": 24}
    with pytest.raises(UserError, match="the limit is this host's memory"):
        workspace.train(model__overrides=sizes)


@pytest.mark.parametrize(
    ("typed", "names"),
    [(("StableAdamW", "InverseSqrt"), ("stable_adamw", "inverse_sqrt")), (("Adam-W", "WSD"), ("adamw", "wsd"))],
)
def test_names_are_resolved_to_one_spelling(workspace, typed, names):
    experiment = resolved(workspace, optimizer__name=typed[0], schedule__name=typed[1])
    assert (experiment.optimizer.name, experiment.schedule.name) == names


@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("optimizer.momentum", 0.9, {}),
        ("optimizer.betas", [0.9, 0.98], {"optimizer__name": "sgd"}),
        ("optimizer.eps", 1e-3, {"optimizer__name": "adafactor"}),
        ("schedule.warmup", 100, {"schedule__name": "constant"}),
        ("schedule.power", 2, {}),
        ("schedule.cycles", 2, {"schedule__name": "cosine"}),
        ("schedule.decay", 2, {}),
        ("schedule.decay", 2, {"deepspeed": {"scheduler": {"type": "WarmupLR"}}}),
        ("schedule.decay_from_start", True, {"schedule__name": "wsd"}),
        ("batch.ramp_from", 0.5, {}),
        ("guard.max_rollbacks", 9, {}),
        ("objective.span_prob", 0.5, {}),
    ],
)
def test_a_key_without_effect_is_refused_unless_the_run_has_started_with_it(workspace, key, value, others):
    settings = others | {key.replace(".", "__"): value}
    with pytest.raises(UserError, match=f"(?s){key} is .* no effect.*--{key} null"):
        resolved(workspace, **settings)
    resolved(workspace, **others | {key.replace(".", "__"): None})
    (run := workspace.folder / "run").mkdir()
    (run / "run.json").touch()
    (run / "config.yaml").write_text(config_text(settings_of(workspace.experiment(**settings))))
    assert settings_of(resolved(workspace, **settings))[key] == value


@pytest.mark.parametrize("one", [1.0, "1.0", "1.00"])
@pytest.mark.parametrize("key", ["schedule.decay", "schedule.warmup", "batch.ramp", "checkpoint.keep_every"])
def test_a_duration_of_one_point_zero_is_refused_unless_the_run_has_started_with_it(workspace, key, one):
    def experiment(value):
        return workspace.experiment(**{"schedule__name": "wsd", key.replace(".", "__"): value})

    with pytest.raises(UserError, match=f"(?s){key} is 1.0, .*100% or 1"):
        check_experiment(experiment(one))
    assert Duration.parse(settings_of(check_experiment(experiment(1)))[key], key) == Duration(1, "steps")
    assert Duration.parse(settings_of(check_experiment(experiment("100%")))[key], key) == Duration(1, "fraction")
    (run := workspace.folder / "run").mkdir()
    (run / "run.json").touch()
    (run / "config.yaml").write_text(config_text(settings_of(experiment(one))))
    assert Duration.parse(settings_of(check_experiment(experiment(one)))[key], key) == Duration(1, "steps")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"csv_monitor": {"enabled": True}}, "csv_monitor.*metrics.jsonl"),
        ({"comet": {"enabled": True}}, "comet.*tracking.wandb"),
        ({"flops_profiler": {"enabled": True}}, "flops_profiler.*pretrain plan"),
        ({"tensorboard": {"enabled": True, "output_path": "logs"}}, "tensorboard.output_path.*output names"),
        ({"wandb": {"enabled": True, "group": "a"}}, "wandb.group.*WANDB_RUN_GROUP"),
        ({"dataloader_drop_last": True}, "dataloader_drop_last"),
        ({"optimizer": {"type": "Adam", "params": {"max_coeff": 0.3}}}, "max_coeff.*Lamb"),
        ({"optimizer": {"type": "Adam", "params": {"momentum": 0.9}}}, "momentum is 0.9"),
        ({"gradient_accumulation_steps": 100_000}, "gradient_accumulation_steps is 100,000, and the limit is 65,536"),
        ({"train_batch_size": 10**9}, "train_batch_size is .* the limit"),
        ({"fp16": {"enabled": True, "initial_scale_power": 65536}}, "initial_scale_power is .* the limit"),
    ],
)
def test_a_json_that_asks_for_what_would_not_happen_is_refused(workspace, entries, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        resolved(workspace, deepspeed=entries)


def test_the_monitors_of_a_json_reach_our_trackers(workspace):
    wandb = {"enabled": True, "team": "lab", "project": "bert"}
    assert resolved(workspace, deepspeed={"wandb": wandb}).tracking.wandb == "lab/bert"
    assert resolved(workspace, deepspeed={"wandb": {"enabled": True}}, tracking__wandb="a/b").tracking.wandb == "a/b"
    with pytest.raises(UserError, match=r"tracking\.wandb is other"):
        resolved(workspace, deepspeed={"wandb": wandb}, tracking__wandb="other")
    off = {name: {"enabled": False, "output_path": "logs"} for name in ("wandb", "comet", "csv_monitor")}
    output = workspace.train(steps=1, deepspeed=off | {"tensorboard": {"enabled": True}}).output
    assert any((output / "tensorboard").iterdir())
    assert pretrain.load_experiment(output / "config.yaml").tracking.wandb is None


def test_a_second_text_that_would_not_be_trained_on_is_refused(workspace):
    workspace.corpus.write_text("".join(json.dumps({"text": t, "de": t}) + "\n" for t in workspace.documents))
    with pytest.raises(UserError, match="mlm does not train on a second text"):
        workspace.train(data__target_column="de")
