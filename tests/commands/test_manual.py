"""The manual is true: its first examples run, its links resolve, and the messages that it quotes exist."""

import csv
import dataclasses
import re
import shlex
import shutil

import pytest
import yaml

from pretrain.main import main
from tests.support.processes import BIN, free_port, run
from tests.support.workspace import ROOT, SHAPE

README = (ROOT / "README.md").read_text()
COMMANDS = [shlex.split(line, comments=True) for line in re.findall(r"(?m)^    (\S.*)", README)]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def block(language, page=README):
    (code,) = re.findall(rf"(?s)```{language}\n(.*?)```", page)
    return code


def write_the_readme_inputs(workspace):
    folder = workspace.folder
    (folder / "corpus").mkdir()
    shutil.move(workspace.corpus, folder / "corpus")
    experiment = yaml.safe_load(block("yaml")) | {"steps": 2, "device": "cpu"}
    experiment["model"]["overrides"] = SHAPE
    (folder / "run.yaml").write_text(yaml.safe_dump(experiment))
    task = {"train": "labelled.csv", "test": "test.csv", "learning_rates": [1e-3], "seeds": 1, "steps": 1}
    (folder / "suite.yaml").write_text(yaml.safe_dump({"tasks": {"parity": task}}))
    (folder / "hosts").write_text("localhost slots=1\n")
    (folder / "pretrain").symlink_to(ROOT / "pretrain")
    rows = [(text, n % 2) for n, text in enumerate(workspace.documents)]
    for name, part in {"labelled.csv": rows[10:], "test.csv": rows[:10]}.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *part])


@pytest.mark.integration
def test_the_commands_of_the_readme_run(workspace, monkeypatch, capsys):
    write_the_readme_inputs(workspace)
    monkeypatch.chdir(workspace.folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.folder / "cache"))
    for program, *words in COMMANDS:
        if program == "pretrain":
            assert main(words) == 0, capsys.readouterr()
        elif program == "deepspeed":
            locally = ["--no_ssh_check", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
            done = run([BIN / program, *locally, *words], cwd=workspace.folder)
            assert done.returncode == 0, done.stdout
        elif program == "make":  # the test targets would run this test again, and the demo has its own test
            assert run([program, "--dry-run", *words]).returncode == 0
        else:
            assert [program, *words] == ["pip", "install", ".[all]"]  # as the wheel's test builds it
    capsys.readouterr()
    exec(block("python"))
    assert "token_str" in capsys.readouterr().out
    models = [f"runs/{name}/model.safetensors" for name in ("tuned/model", "half")]
    for path in ("report.html", "runs/scores/report.html", "predictions.jsonl", *models):
        assert (workspace.folder / path).is_file()


@pytest.mark.parametrize("stops", [False, True])
def test_the_callback_of_the_experiments_page_works(workspace, monkeypatch, capsys, stops):
    code = block("python", (ROOT / "docs/experiments.md").read_text())
    experiment = workspace.experiment(log_every=10)
    if stops:  # any loss is worse than this one
        code = code.replace('float("inf")', "0.0")
        assert "0.0, False" in code
    (workspace.folder / "run.yaml").write_text(yaml.safe_dump(dataclasses.asdict(experiment)))
    monkeypatch.chdir(workspace.folder)
    exec(code, variables := {})
    result, printed = variables["result"], capsys.readouterr().out
    assert (result.finished, result.step) == ((False, 0) if stops else (True, 20))
    assert (result.output / "model").is_dir() == result.finished
    assert f"saved {result.output}/checkpoints/step-{result.step}\n" in printed
    if not stops:
        last = workspace.lines()[-1]
        assert f"step 20 loss {last['loss']}\n" in printed
        assert (result.tokens, result.eval_loss) == (last["tokens"], workspace.series(key="eval_loss")[-1])


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_the_readme_lists_the_page(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in README


def test_troubleshooting_quotes_real_messages():
    source = "".join(file.read_text() for file in (ROOT / "pretrain").rglob("*.py"))
    table = (ROOT / "docs/troubleshooting.md").read_text().partition("## Messages")[2].partition("##")[0]
    quoted = re.findall(r"`(.*?)`", " ".join(re.findall(r"(?m)^\| (`.*?) \|", table)))
    assert len(quoted) > 10
    assert [message for message in quoted if message not in source] == []
