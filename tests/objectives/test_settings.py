"""Which keys of the section `objective` each objective takes."""

import dataclasses
import json
import re

import pytest

import pretrain
from pretrain import UserError
from pretrain.build.data import load_data
from pretrain.config.objective_settings import BUILTIN, ObjectiveConfig, unused_keys
from pretrain.config.parsing import dump_experiment
from pretrain.config.validation import validate
from pretrain.main import main
from pretrain.objectives import OBJECTIVES, checked_objective
from tests.support.objectives import settings_for
from tests.support.stages import inputs_of
from tests.support.workspace import ROOT


class CustomElectra(OBJECTIVES["electra"]):
    pass


class CustomLM(OBJECTIVES["lm"]):
    pass


def test_every_key_belongs_to_an_objective_and_every_objectives_keys_can_be_set():
    assert not set.intersection(*map(unused_keys, BUILTIN))
    assert all(issubclass(ObjectiveConfig, settings) for _, settings in BUILTIN.values())
    assert unused_keys("not_imported.Objective") == set()


def test_another_objectives_key_is_refused_with_its_users_and_a_remedy_that_works():
    flags = ["--objective.name=t5", "--objective.mask_share=0.5"]
    with pytest.raises(
        UserError, match=r"mask_share .* t5 .* mlm, bert, albert, electra, distill, cls_mlm, bart\."
    ) as refusal:
        validate(pretrain.load_experiment(flags=flags))
    validate(pretrain.load_experiment(flags=flags + re.search("`(.*)`", refusal.value.remedy)[1].split()))


def test_a_file_that_lists_every_default_is_accepted(tmp_path):
    (tmp_path / "config.yaml").write_text(dump_experiment(pretrain.Experiment()))
    assert "rtd_weight" in (tmp_path / "config.yaml").read_text()
    validate(pretrain.load_experiment(tmp_path / "config.yaml", flags=["--objective.name=lm"]))


def test_a_custom_objective_takes_the_masking_keys_and_those_of_its_base_class(workspace):
    assert checked_objective(ObjectiveConfig(name=f"{__name__}.CustomElectra", rtd_weight=1)) is CustomElectra
    assert checked_objective(ObjectiveConfig(name=f"{__name__}.CustomLM", mask_share=0.5)) is CustomLM
    with pytest.raises(UserError, match=r"rtd_weight .* a setting of electra"):
        workspace.train(objective__name=f"{__name__}.CustomLM", objective__rtd_weight=1)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_refused_key_would_not_have_changed_the_examples(module_workspace, name):
    changed = {"masks": "static", "masking": "word", "mask_rate": 0.5, "max_predictions": 1, "span_prob": 0.9}
    changed |= {"longest_span": 1, "mask_share": 0, "random_share": 0.2, "short_seq_prob": 0.9, "gap_sentences": "lead"}
    settings = settings_for(module_workspace, name)
    experiment = module_workspace.experiment(**settings)
    inputs = inputs_of(experiment, settings["model__name"])
    objective, examples = inputs.objective, load_data(experiment, inputs).train_examples
    expected = [repr(examples.build(index, 1)) for index in range(len(examples))]
    config = dataclasses.replace(objective.config, **{key: changed[key] for key in changed.keys() & unused_keys(name)})
    objective.config, objective.masker = config, type(objective)(config, inputs.vocabulary, 24).masker
    examples = load_data(experiment, inputs).train_examples
    assert [repr(examples.build(index, 1)) for index in range(len(examples))] == expected


def test_evaluating_with_another_objective_refuses_the_users_keys_but_not_the_runs(workspace, capsys):
    run = workspace.train(objective__name="bert", objective__short_seq_prob=0.5, steps=1).output
    table = settings_for(workspace, "prefixlm")["data__train"]
    command = ["evaluate", str(run), "--objective.name=prefixlm", f"--data.eval={table}", "--json"]
    capsys.readouterr()
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["loss"] > 0
    assert main([*command, "--objective.short_seq_prob=0.5"]) == 2
    assert "prefixlm does not use it" in capsys.readouterr().err


def test_the_manual_lists_the_objectives_that_use_each_key():
    section = (ROOT / "docs/objectives.md").read_text().partition("## Settings")[2].partition("\n## ")[0]
    rows = [[re.findall(r"`(\w+)`", cell) for cell in row] for row in re.findall(r"\| (`.+) \| (.+) \|", section)]
    keys = set.union(*map(unused_keys, BUILTIN))
    users = {key: [name for name in BUILTIN if key not in unused_keys(name)] for key in keys}
    assert {key: names for listed, names in rows for key in listed} == users
