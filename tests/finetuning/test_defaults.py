"""The learning rate and the length of a fine-tuning that sets none."""

import pickle

import pytest

import pretrain
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.finetuning import defaults
from tests.support.labelled import write_labelled

UNSET = {"objective__name": "cls", "optimizer__lr": None, "steps": None}


def filled(workspace, records=64, json_settings=None, **settings):
    write_labelled(path := workspace.folder / "train.jsonl", "cls", records)
    experiment = workspace.experiment(data__train=path, **UNSET | settings)
    defaults.fill_defaults(experiment, DeepSpeedJson.read(json_settings or {}))
    return experiment


@pytest.mark.parametrize(("width", "rate"), [(1024, 5e-5), (768, 5e-5), (384, 2e-4), (192, 8e-4), (64, 1e-3)])
def test_a_narrower_model_gets_a_higher_rate(workspace, width, rate):
    assert filled(workspace, model__overrides={"hidden_size": width}).optimizer.lr == rate


def test_the_width_is_found_under_a_familys_own_name(workspace):
    assert filled(workspace, model__name="distilbert-tiny", model__overrides={"dim": 384}).optimizer.lr == 2e-4


@pytest.mark.parametrize(
    ("records", "settings", "epochs"),
    [
        (4000, {}, 3),
        (1000, {}, 8),
        (1000, {"data__holdout": 0.5}, 16),
        (4000, {"data__max_examples": 800}, 10),
        (4000, {"data__examples_per_class": 250}, 16),
        (10, {}, 20),
        (10, {"epochs": 2}, 2),
        (10, {"steps": 5}, None),
    ],
)
def test_few_records_get_more_epochs(workspace, records, settings, epochs):
    assert filled(workspace, records, **settings).epochs == epochs


def test_preprocessed_examples_are_not_taken_for_few(workspace):
    (path := workspace.folder / "dataset.pt").write_bytes(pickle.dumps(([2, 9, 3], 1, [1, 1, 1]), 4) * 9000)
    experiment = workspace.experiment(data__train=path, **UNSET)
    defaults.fill_defaults(experiment, DeepSpeedJson.read({}))
    assert experiment.epochs == 3


def test_a_width_of_zero_is_a_users_mistake(workspace):
    write_labelled(path := workspace.folder / "train.jsonl", "cls", 24)
    experiment = workspace.experiment(data__train=path, eval_every=9, model__overrides={"hidden_size": 0}, **UNSET)
    with pytest.raises(pretrain.UserError):
        pretrain.finetune("bert-tiny", experiment, seeds=1)


def test_what_the_deepspeed_json_sets_is_left_to_it(workspace):
    scheduler = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.1, "total_num_steps": 9}}
    experiment = filled(workspace, json_settings={"scheduler": scheduler})
    assert (experiment.optimizer.lr, experiment.epochs) == (None, None)


@pytest.mark.slow
def test_a_begun_fine_tuning_keeps_its_values(workspace):
    write_labelled(path := workspace.folder / "train.jsonl", "cls", 24)
    settings = UNSET | {"data__train": path, "eval_every": 100}
    pretrain.finetune("bert-tiny", workspace.experiment(**settings | {"optimizer__lr": 5e-5, "epochs": 3}), seeds=1)
    pretrain.finetune("bert-tiny", workspace.experiment(**settings), seeds=2)
    assert workspace.series("run/seed-2", "lr") == workspace.series("run/seed-1", "lr")
