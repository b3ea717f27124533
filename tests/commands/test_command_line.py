import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

import pretrain
from pretrain import UserError
from pretrain.config.validation import validate
from pretrain.main import main
from pretrain.storage.shipped import shipped
from tests.support.processes import BIN, deepspeed, run
from tests.support.workspace import ROOT


def test_help_imports_nothing_slow():
    done = run([sys.executable, "-X", "importtime", "-m", "pretrain", "--help"], stderr=subprocess.PIPE)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "The peak learning rate" in done.stdout
    assert "jsonargparse" in imported
    assert not imported & {"torch", "transformers", "deepspeed", "numpy"}


def test_a_reader_that_leaves_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    done = run([sys.executable, "-m", "pretrain", "migrate", "uer", "--"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert "BrokenPipe" not in done.stderr


def test_a_users_objects_are_finalized_at_exit():
    """As those of a custom objective are, which may have a file to finish."""
    script = """
import os, pretrain.main
class Recorder:
    def __del__(self, write=os.write):
        write(1, b"finalized")
recorder = Recorder()
recorder.itself = recorder
pretrain.main.run()
"""
    done = run([sys.executable, "-c", script, "migrate", "uer", "--"])
    assert (done.returncode, done.stdout[-9:]) == (0, "finalized")


def test_files_and_flags_layer_in_order(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("seed: 5\nsteps: 9\noptimizer: {lr: 1e-3, eps: 1e-7}\nmodel: {overrides: {a: 1}}")
    (tmp_path / "b.yaml").write_text(
        "steps: 7\r\noptimizer:\r\n  lr: 2e-3\r\nmodel.overrides: {b: x}\r\n", encoding="utf-16"
    )
    files = ["--config", str(tmp_path / "a.yaml"), f"--config={tmp_path / 'b.yaml'}"]
    with pytest.raises(SystemExit, match="0"):
        main(["--local_rank=0", *files, "--optimizer.lr", "3e-4", "--model.overrides.c", "0.5", "--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["seed"], printed["steps"]) == (5, 7)
    assert (printed["optimizer"]["lr"], float(printed["optimizer"]["eps"])) == (3e-4, 1e-7)
    assert printed["model"]["overrides"] == {"a": 1, "b": "x", "c": 0.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\noptimiser: {lr: 1}", "(?s)line 2: optimiser is not a setting.*Did you mean optimizer"),
        ("lr: 0.1", "(?s)line 1: lr is not a setting.*optimizer.lr"),
        ("data:\n  train: a.txt\n  max_length: long", "line 3: data.max_length must be a whole number, not long"),
        ("steps: 1\nseed: 1\nsteps: 2", "line 3: steps is already set on line 1"),
        ("model: bert-mini", "(?s)line 1: model is a section.*model: {name"),
        ("data:\n\ttrain: a.txt", "line 2: .*cannot start any token"),
        ("data:\n  train: [*.txt]", "(?s)line 2: .*quote"),
        ("output: !!python/object/apply:os.getcwd []", "run.yaml"),
        ("", "holds no settings"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        pretrain.load_experiment(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["--optimizer.lrr=1"], "Did you mean optimizer.lr?"),
        (["--steps", "ten"], "steps must be a whole number"),
        (["--config", "nowhere.yaml"], "nowhere.yaml is neither a file"),
        (["prepare", "--data.train", "nowhere.txt"], "nowhere.txt does not exist"),
    ],
)
def test_a_mistake_ends_in_a_few_lines_and_status_2(capsys, arguments, message):
    assert main(arguments) == 2
    said = capsys.readouterr().err
    assert message in said
    assert len(said.splitlines()) <= 3


def test_prepare_prints_one_json_object(workspace, capsys):
    assert main(["prepare", "--json", *workspace.flags(output=None)]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["records"], printed["tokens"]) == (60, sum(len(text.split()) for text in workspace.documents))
    assert not (workspace.folder / "run").exists()


def test_tokenizer_prints_one_json_object(workspace, capsys):
    folder = workspace.folder / "trained"
    assert main(["tokenizer", "--json", f"--to={folder}", *workspace.flags(tokenizer__name=None)]) == 0
    pieces = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    assert json.loads(capsys.readouterr().out) == {"folder": str(folder), "vocab_size": len(pieces)}


@pytest.mark.integration
def test_doctor_prints_one_json_object(workspace, capsys):
    assert main(["doctor", "--json", *workspace.flags(data__train="nowhere.txt")]) == 1
    printed = json.loads(capsys.readouterr().out)
    (failed,) = (check for check in printed["checks"] if not check["ok"])
    assert (printed["ok"], failed["host"], failed["check"]) == (False, "localhost", "data")
    assert "nowhere.txt does not exist" in failed["finding"]
    assert {"devices", "output"} < {check["check"] for check in printed["checks"]}


@pytest.mark.parametrize("name", shipped("recipes"))
def test_shipped_recipes_are_valid(name):
    experiment = pretrain.load_experiment(f"recipes/{name}.yaml")
    validate(experiment)
    assert experiment.output == f"runs/{name}"


def test_the_public_names():
    assert all(getattr(pretrain, name).__name__ == name for name in pretrain.__all__)
    assert set(pretrain.__all__) == set(
        "Callback Example Experiment Objective Prepared Result RunFailed Targets UserError".split()
        + "convert evaluate finetune load_experiment plan predict prepare scorecard train".split()
    )


@pytest.mark.integration
def test_the_launcher_runs_the_books_recipe_without_noise_or_a_compiler(workspace, shared, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(workspace.folder / "compiled"))
    flags = [
        "--steps=2",
        "--batch.sequences=4",
        "--data.holdout=0.001",
        f"--data.train={shared}/data/en_books/a*.jsonl",
    ]
    flags += [f"--output={workspace.folder / 'run'}", f"--data.cache={workspace.folder / 'cache'}"]
    done = deepspeed(workspace.folder, 2, "pretrain/main.py", "--config", "recipes/en_books.yaml", *flags)
    assert done.returncode == 0, done.stdout
    logged = [line[21:] for line in (workspace.folder / "run/train.log").read_text().splitlines()]
    assert [line for line in done.stdout.splitlines() if not line.startswith("[20")] == logged  # but for the launcher's
    assert "2 ranks" in done.stdout
    assert not (workspace.folder / "compiled").exists()
    assert workspace.weights()["bert.embeddings.word_embeddings.weight"].shape == (30522, 256)


@pytest.mark.integration
def test_under_the_launcher_a_mistake_is_printed_once_with_status_2(workspace):
    done = deepspeed(workspace.folder, 2, "pretrain/main.py", *workspace.flags(data__max_length=9999))
    assert done.returncode == 2
    assert done.stdout.count("Error: data.max_length is 9,999") == 1
    assert "Traceback" not in done.stdout


@pytest.mark.integration
def test_installed_from_a_wheel_it_trains_in_another_folder_with_shipped_files(workspace):
    source, site = workspace.folder / "source", workspace.folder / "site"
    generated = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__")
    outputs = {str(ROOT): {"runs", "build"}}  # the package has folders of these names too
    shutil.copytree(ROOT, source, ignore=lambda at, names: generated(at, names) | outputs.get(str(at), set()))
    built = run([BIN / "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source])
    assert built.returncode == 0, built.stdout
    modules = [{path.relative_to(root) for path in (root / "pretrain").rglob("*.py")} for root in (site, ROOT)]
    assert modules[0] == modules[1]
    shutil.rmtree(source)
    elsewhere = {"cwd": workspace.folder, "env": os.environ | {"PYTHONPATH": str(site)}}
    code = "from pretrain.storage.shipped import find; print(find('recipes', 'demo', ''))"
    assert run([sys.executable, "-c", code], **elsewhere).stdout.startswith(str(site))
    flags = workspace.flags(deepspeed="ds_configs/zero2.json", optimizer__name="adamw")
    done = run(
        [site / "bin/pretrain", "--config", "recipes/demo.yaml", *flags, "--tokenizer.lowercase=null"], **elsewhere
    )
    assert done.returncode == 0, done.stdout
    assert "ZeRO-2" in done.stdout
