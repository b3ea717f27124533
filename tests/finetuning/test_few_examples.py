"""`data.examples_per_class` and `data.max_examples`."""

import json
from collections import Counter

import pytest

from pretrain import UserError
from pretrain.build.data import load_data
from pretrain.commands import dispatch
from tests.support.labelled import write_labelled
from tests.support.stages import inputs_of
from tests.support.workspace import SPECIAL, WORDS, StopAfter

SIZES = {"red": 40, "green": 30, "blue": 18, "rare": 2}


def table(workspace):
    """It is sorted by its label, and no two texts are alike."""
    labels = list(Counter(SIZES).elements())
    rows = [{"text": f"{word} {WORDS[0]}" + " ." * (n % 4), "label": labels[n]} for n, word in enumerate(WORDS)]
    (path := workspace.folder / "table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"objective__name": "cls", "data__train": path, "data__holdout": 0.2}


def drawn(workspace, **settings):
    """The first word of each training record with its class, those of the validation records, and the classes."""
    experiment = workspace.experiment(**table(workspace) | settings)
    data = load_data(experiment, inputs := inputs_of(experiment))
    names = list(inputs.objective.classes)

    def records(examples):
        return {
            inputs.tokenizer.decode(one.input_ids[1:]).split()[0]: names[one.targets["cls"].labels[0]]
            for one in examples.every()
        }

    return records(data.train_examples), records(data.eval_examples), names


def test_each_class_gives_its_share_or_what_it_has_and_validation_stays(workspace, caplog):
    everything, validation, classes = drawn(workspace)
    few, *rest = drawn(workspace, data__examples_per_class=5)
    rare = Counter(everything.values())["rare"]
    assert Counter(few.values()) == {"red": 5, "green": 5, "blue": 5, "rare": rare}
    assert few.items() <= everything.items()
    assert rest == [validation, classes]
    assert f"for 1 of its classes: 'rare', with {rare}" in caplog.text
    assert drawn(workspace, data__examples_per_class=2)[0].items() < few.items()


def test_the_classes_come_from_the_whole_file(workspace):
    one, _, classes = drawn(workspace, data__max_examples=1)
    assert (len(one), classes) == (1, sorted(SIZES))
    assert drawn(workspace, data__max_examples=1000) == drawn(workspace)


@pytest.mark.parametrize("key", ["data__examples_per_class", "data__max_examples"])
def test_the_seed_decides_and_the_tokenizer_does_not(workspace, key):
    letters = workspace.folder / "letters" / "vocab.txt"
    letters.parent.mkdir()
    letters.write_text("\n".join([*SPECIAL, ".", *"bdklmnprs", *(f"##{letter}" for letter in "aeiount")]) + "\n")
    first = drawn(workspace, **{key: 7})
    assert drawn(workspace, tokenizer__name=letters, **{key: 7}) == first
    assert drawn(workspace, seed=2, **{key: 7})[0] != first[0]


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("cls", {"data__examples_per_class": 2, "data__max_examples": 2}, "Both"),
        ("cls", {"data__max_examples": 2, "data__temperature": 2}, "mixes its entries"),
        ("mlm", {"data__max_examples": 2}, "running text"),
        ("tagging", {"data__examples_per_class": 2}, "has no class"),
        ("regression", {"data__examples_per_class": 2}, "has no class"),
    ],
)
def test_a_draw_without_a_meaning_is_refused(workspace, task, settings, message):
    write_labelled(path := workspace.folder / "train.jsonl", task)
    with pytest.raises(UserError, match=message):
        workspace.train(objective__name=task, data__train=path, **settings)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_records_and_evaluate_finds_its_split(workspace, capsys):
    settings = table(workspace) | {"data__examples_per_class": 3, "eval_every": 6, "seed": 5}
    workspace.train("whole", **settings)
    workspace.train(callbacks=[StopAfter(3)], **settings)
    with pytest.raises(UserError, match="examples_per_class was 3 and is now 4"):
        workspace.train(**settings | {"data__examples_per_class": 4})
    workspace.train("all", callbacks=[StopAfter(1)], **settings | {"data__examples_per_class": None})
    with pytest.raises(UserError, match="examples_per_class was"):
        workspace.train("all", **settings)
    result = workspace.train(**settings | {"data__examples_per_class": None})
    assert workspace.series() == workspace.series("whole")
    capsys.readouterr()
    dispatch(["evaluate", str(result.output), "--json"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(result.eval_loss, abs=1e-5)
