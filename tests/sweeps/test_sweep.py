"""Sweeps in one process. test_workers.py has those with workers and ranks."""

import json
import os
import signal
from contextlib import contextmanager

import pytest
import transformers

from pretrain.main import main
from pretrain.sweeps.checking import check_trial
from pretrain.training import run as running
from pretrain.trials.trial import Trial
from tests.support.objectives import settings_for
from tests.support.pairs import write_pairs
from tests.support.workspace import PIECES, SHAPE, make_documents, snapshot, write_jsonl

pytestmark = pytest.mark.slow


def command(workspace, *variations, **settings):
    flags = workspace.flags("sweep", **{"eval_every": 100, "steps": 1} | settings)
    return ["sweep", *flags, *(f"--vary={one}" for one in variations)]


def printed(capsys, words, status=0):
    capsys.readouterr()
    found, output = main([*words, "--json"]), capsys.readouterr()
    assert found == status, output.err
    return output.err if status == 2 else json.loads(output.out)


def states(result):
    return {json.dumps(list(run["settings"].values())): run["state"] for run in result["runs"]}


def test_trials_are_ordinary_runs_and_only_new_ones_train(workspace, capsys):
    folder = workspace.folder / "sweep"
    first = printed(capsys, command(workspace, "optimizer.lr=1e30,3e-2", steps=2))
    assert list(states(first).items()) == [("[0.03]", "finished"), ("[1e+30]", "diverged")]
    alone = workspace.train("alone", eval_every=100, steps=2, optimizer__lr=3e-2)
    assert first["best"] == first["runs"][0]
    assert (first["best"]["eval_loss"], first["note"]) == (alone.eval_loss, None)
    assert workspace.series("sweep/optimizer.lr=0.03") == workspace.series("alone")
    assert len({file.name[:32] for file in workspace.folder.glob("cache/shards/*/[!.]*")}) == 1

    before = {run["output"]: snapshot(folder / run["output"]) for run in first["runs"]}
    more = printed(capsys, command(workspace, "seed=1", "optimizer.lr=1e-4,0.03,1e30", steps=2))
    assert {output: snapshot(folder / output) for output in before} == before
    assert [run["output"] in before for run in more["runs"]] == [True, False, True]
    assert "optimizer.lr=0.0001,seed=1" in (folder / "report.html").read_text()

    refusal = printed(capsys, command(workspace, "optimizer.lr=3e-2,1e-3", steps=4), 2)
    assert "optimizer.lr=0.03 was trained with steps 2, which is now 4" in refusal
    assert not (folder / "optimizer.lr=0.001").exists()


@pytest.mark.parametrize(
    ("variation", "settings", "message"),
    [
        ("data.max_length=24,600", {}, "data.max_length=600: data.max_length is 600, but the model has 512"),
        ("optimizer.name=adamw,adamww", {}, "optimizer.name=adamww: optimizer.name: 'adamww' is unknown"),
        ("optimizer.weight_decay=null,0.01", {}, "would be the same run"),
        ("seed=1,2", {"eval_every": 0}, "no validation loss to rank by"),
        ("data.holdout=0.1,0", {}, "data.holdout=0.0: There is no validation text"),
    ],
)
def test_a_mistake_in_any_trial_trains_none(workspace, capsys, variation, settings, message):
    assert message in printed(capsys, command(workspace, variation, **settings), 2)
    assert not list(workspace.folder.glob("sweep/[!.]*"))


@contextmanager
def before_each_export(act):
    """A signal then comes after the last step, so the run finishes."""
    export = running.export_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "export_model", lambda run, *rest: (act(run.experiment), export(run, *rest)))
        yield


def test_a_failure_and_a_late_signal_lose_nothing(workspace, capsys):
    def fail_then_signal(experiment):
        if experiment.seed == 1:
            raise RuntimeError("a broken device")
        os.kill(os.getpid(), signal.SIGTERM)

    with before_each_export(fail_then_signal):
        stopped = printed(capsys, command(workspace, "seed=1,2,3"), 75)
    assert states(stopped) == {"[1]": "failed", "[2]": "finished", "[3]": "unfinished"}
    assert "a broken device" in stopped["runs"][1]["error"]
    assert main(command(workspace, "seed=1,2,3")) == 0
    table = capsys.readouterr().out.partition("\nrank ")[2].splitlines()[1:4]
    losses = {seed: workspace.series(f"sweep/seed={seed}", "eval_loss")[-1] for seed in (1, 2, 3)}
    expected = [[str(seed), "finished", f"{losses[seed]:.4f}"] for seed in sorted(losses, key=losses.get)]
    assert [[*row.split()[1:3], row.split()[-1]] for row in table] == expected


def test_seeds_and_mask_rates_are_scored_on_the_same_masks(workspace, capsys):
    start = workspace.folder / "start"
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(PIECES), **SHAPE)).save_pretrained(start)
    transformers.BertTokenizer(str(workspace.vocabulary)).save_pretrained(start)
    files = [workspace.folder / f"{seed}.yaml" for seed in (1, 5)]
    for file in files:
        file.write_text(f"seed: {file.stem}\nobjective.mask_rate: 0.{file.stem}")
    words = command(workspace, f"config={files[0]},{files[1]}", model__name=start, optimizer__lr=0)
    result = printed(capsys, words)
    assert result["runs"][0]["eval_loss"] == result["runs"][1]["eval_loss"] > 0
    assert (result["ranked_by"], result["note"]) == ("eval_loss", None)


def test_the_lengths_of_a_last_phase_are_compared_at_the_shortest(workspace, capsys):
    phases = [{"name": "main", "steps": 1}, {"name": "long", "steps": 1, "optimizer": {"lr": 0}}]
    words = command(workspace, "phases.long.data.max_length=12,40", steps=None, phases=phases, data__holdout=0.1)
    with before_each_export(lambda trial: trial.data.max_length == 40 and os.kill(os.getpid(), signal.SIGTERM)):
        assert set(states(printed(capsys, words, 75)).values()) == {"unscored"}
    result = printed(capsys, words)
    short, long = sorted(result["runs"], key=lambda run: run["settings"]["phases.long.data.max_length"])
    assert short["eval_loss"] != long["eval_loss"]  # though the weights are the same
    assert [short["score"], long["score"]] == pytest.approx([short["eval_loss"]] * 2, rel=1e-6)
    assert result["ranked_by"] == "common_eval_loss"
    assert "differ in their data.max_length" in result["note"]


def test_other_tokenizers_compare_once_they_are_given_one_text(workspace, capsys):
    other = workspace.folder / "other.txt"
    other.write_text("\n".join([*PIECES[:5], *reversed(PIECES[5:])]))
    variation = f"tokenizer.name={workspace.vocabulary},{other}"
    result = printed(capsys, command(workspace, variation))
    assert ([(run["group"], run["rank"]) for run in result["runs"]], result["best"]) == ([(1, 1), (2, 1)], None)
    assert "Repeat the command with one data.eval" in result["note"]

    file = write_jsonl(workspace.folder / "eval.jsonl", ["ban den bat ."])
    again = printed(capsys, command(workspace, variation, data__eval=file))
    assert (again["ranked_by"], [run["rank"] for run in again["runs"]]) == ("bits_per_byte", [1, 2])
    assert {run["eval_loss"] for run in again["runs"]} == {run["eval_loss"] for run in result["runs"]}


def test_a_validation_file_that_changed_between_commands_is_noticed(workspace, capsys):
    file, settings = workspace.folder / "eval.jsonl", settings_for(workspace, "cls") | {"data__target_column": "none"}
    for seeds, labels in (("1", "ab"), ("1,2", "cca")):
        rows = zip(make_documents(len(labels), seed=len(labels)), labels, strict=True)
        file.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))
        result = printed(capsys, command(workspace, f"seed={seeds}", **settings, data__eval=file))
    old, new = sorted(result["runs"], key=lambda run: run["settings"]["seed"])
    assert "differ in their validation text" in result["note"]
    assert new["score"] == pytest.approx(new["eval_loss"])
    again = printed(capsys, ["evaluate", old["output"], "--device=cpu"])
    assert old["eval_loss"] != old["score"] == pytest.approx(again["loss"])


def test_joined_documents_are_another_validation_text(workspace):
    apart, joined = (Trial("", workspace.experiment(objective__join_documents=one)) for one in (False, True))
    assert check_trial(apart).validation.text != check_trial(joined).validation.text


def test_minimal_pairs_rank_the_highest_accuracy_first_whatever_the_objective(workspace, capsys):
    words = [*command(workspace, "objective.name=lm,mlm"), "--metric=minimal_pairs_accuracy"]
    assert "Set data.minimal_pairs" in printed(capsys, words, 2)
    result = printed(capsys, [*words, f"--data.minimal_pairs={write_pairs(workspace.folder / 'pairs.jsonl', 50)}"])
    first, second = (workspace.series(run["output"], "minimal_pairs_accuracy")[-1] for run in result["runs"])
    assert [run["score"] for run in result["runs"]] == [first, second]
    assert first > second
    assert (result["best"], result["ranked_by"]) == (result["runs"][0], "minimal_pairs_accuracy")
