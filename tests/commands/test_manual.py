"""The manual says what is so: the README's commands run, and the pages' links and quotations hold."""

import csv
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
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def block(language):
    (code,) = re.findall(rf"(?s)```{language}\n(.*?)```", README)
    return code


def be_a_new_user(workspace):
    folder = workspace.folder
    (folder / "corpus").mkdir()
    shutil.move(workspace.corpus, folder / "corpus")
    experiment = yaml.safe_load(block("yaml")) | {"steps": 2, "device": "cpu"}
    experiment["model"]["overrides"] = SHAPE
    (folder / "run.yaml").write_text(yaml.safe_dump(experiment))
    (folder / "hosts").write_text("localhost slots=1\n")
    (folder / "pretrain").symlink_to(ROOT / "pretrain")
    with (folder / "labelled.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((text, n % 2) for n, text in enumerate(workspace.documents))])


@pytest.mark.slow
def test_the_commands_of_the_readme_run(workspace, monkeypatch, capsys):
    be_a_new_user(workspace)
    monkeypatch.chdir(workspace.folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.folder / "cache"))
    for program, *words in COMMANDS:
        if program == "pretrain":
            assert main(words) == 0, capsys.readouterr()
        elif program == "deepspeed":
            locally = ["--no_ssh_check", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
            done = run([BIN / program, *locally, *words], cwd=workspace.folder)
            assert done.returncode == 0, done.stdout
        elif program == "make":  # `make test` is what runs this, and the demo has a test of its own
            assert run([program, "--dry-run", *words]).returncode == 0
        else:
            assert [program, *words] == ["pip", "install", ".[all]"]  # as the wheel's test builds it
    capsys.readouterr()
    exec(block("python"))
    assert "token_str" in capsys.readouterr().out
    for path in ("report.html", "runs/tuned/model/model.safetensors", "runs/half/model.safetensors"):
        assert (workspace.folder / path).is_file()


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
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
