import json
import math
import subprocess
import sys
from html.parser import HTMLParser

import fsspec
import pytest
import yaml

from pretrain.main import main
from pretrain.report import charts
from tests.support.workspace import ROOT, StopAfter, make_documents, write_jsonl

HOSTILE = '<script>alert(1)</script><img src=x onerror="a">{{7*7}}[red]\x1b[2J'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text, self.charts = [], "", {}
        self.rows, self._is_in_cell = [], False
        self.feed(file.read_text(encoding="utf-8"))
        self.rows = [[" ".join(cell.split()) for cell in row] for row in self.rows]

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if tag == "tr":
            self.rows.append([])
        if tag in ("th", "td"):
            self.rows[-1].append("")
            self._is_in_cell = True
        if tag == "svg":
            self.shapes = self.charts.setdefault(attributes.get("aria-label"), {"polyline": [], "polygon": []})
        if "points" in attributes:
            self.shapes[tag].append([tuple(map(float, pair.split(","))) for pair in attributes["points"].split()])

    def handle_endtag(self, tag):
        self._is_in_cell &= tag not in ("th", "td")

    def handle_data(self, data):
        self.text += data
        if self._is_in_cell:
            self.rows[-1][-1] += data


def write_run(folder, lines, settings=None, start_times=()):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "config.yaml").write_text(yaml.safe_dump(settings or {}))
    starts = [{"time": time, "step": 0} for time in start_times]
    (folder / "starts.json").write_text(json.dumps({"format": 1, "id": "a", "starts": starts}))
    return str(folder)


def line(step, **metrics):
    return {"step": step, "loss": 5.0, "tokens": 100 * step, "time": 1000.0 + step} | metrics


def as_json(capsys, *arguments):
    capsys.readouterr()
    assert main(["report", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_real_runs_finished_or_not(workspace, capsys, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    workspace.train("a", eval_every=3)
    workspace.train("b", [StopAfter(4)], eval_every=3, optimizer__lr=1e-2)
    last = workspace.lines("b")[-1]
    with (workspace.folder / "b" / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 5, "loss": 1.')
    found = as_json(capsys, "a", "b", "./a/")
    a, b = found["runs"]
    assert found["differences"] == {"optimizer.lr": [3e-3, 1e-2]}
    assert (a["finished"], a["step"], a["eval_loss"]) == (True, 6, workspace.series("a", "eval_loss")[-1])
    assert (b["finished"], b["step"], b["loss"], b["tokens"]) == (False, 4, last["loss"], last["tokens"])
    assert not (workspace.folder / "report.html").exists()

    assert main(["report", "a", "b"]) == 0
    printed, page = capsys.readouterr().out, Page(workspace.folder / "report.html")
    for text in (printed, page.text):
        assert all(word in text for word in ("unfinished", f"{last['loss']:.4f}", "optimizer.lr", "0.003", "0.01"))
    assert a["starts"][0]["hardware"][0]["device"] in page.text
    for title in ("loss by steps", "loss by tokens", "learning rate by steps", "gradient norm by steps"):
        assert list(map(len, page.charts[title]["polyline"])) == [6, 4]
    heights = [y for _, y in page.charts["loss by steps"]["polyline"][0]]
    losses = workspace.series("a")
    scale = (heights[-1] - heights[0]) / (losses[-1] - losses[0])
    assert scale < 0 and heights == pytest.approx([heights[0] + scale * (v - losses[0]) for v in losses], abs=0.5)


def test_runs_on_other_text_or_vocabularies_under_the_same_names_are_told_apart(workspace, capsys, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    workspace.train("a", [StopAfter(1)])
    workspace.train("same", steps=1)
    workspace.vocabulary.write_text(workspace.vocabulary.read_text() + "extra\n")
    workspace.train("vocabulary", [StopAfter(1)])
    write_jsonl(workspace.corpus, make_documents(seed=1))
    workspace.train("text", [StopAfter(1)])
    assert list(as_json(capsys, "a", "vocabulary")["differences"]) == ["vocabulary_fingerprint"]
    assert "training_data_fingerprint" in as_json(capsys, "vocabulary", "text")["differences"]
    for other in ("same", "text"):
        assert main(["report", "a", other]) == 0
        for text in (capsys.readouterr().out, Page(workspace.folder / "report.html").text):
            assert ("differ in their vocabulary, training data" in text) == (other == "text")


def test_users_text_stays_text_and_the_page_loads_nothing(tmp_path, capsys):
    settings = {"data": {"train": ["https://me:hunter2@host/a"]}, "model": {"name": HOSTILE}, HOSTILE: 1}
    lines = [line(1), {"step": 1, f"eval_{HOSTILE}_loss": 2.0}]
    first = write_run(tmp_path / HOSTILE.replace("/", "") / "run", lines, settings)
    second = write_run(tmp_path / "bücher 书" / "run", [line(1)])
    assert main(["report", first, second, "--output", str(tmp_path / "new" / "page.html")]) == 0
    printed, page = capsys.readouterr().out, Page(tmp_path / "new" / "page.html")
    assert not {"script", "img", "link", "iframe", "a"} & {tag for tag, _ in page.tags}
    assert not {"src", "href", "onerror"} & {name for _, attributes in page.tags for name in attributes}
    assert "url(" not in page.text and "@import" not in page.text
    for text in (printed, page.text):
        assert HOSTILE.replace("\x1b", "\\x1b") in text and "bücher 书/run" in text
        assert "\x1b" not in text and "hunter2" not in text


def test_a_long_run_stays_small_and_keeps_its_spike(tmp_path):
    lines = [line(n, loss=9.0 if n == 12_345 else 3 + math.sin(n) / 10) for n in range(1, 30_001)]
    assert main(["report", write_run(tmp_path / "run", lines), "--output", str(tmp_path / "page.html")]) == 0
    assert (tmp_path / "page.html").stat().st_size < 50_000
    shapes = Page(tmp_path / "page.html").charts["loss by steps"]
    x, y = min(shapes["polygon"][0], key=lambda point: point[1])
    (left, level), *_, (right, _) = shapes["polyline"][0]
    assert (x - left) / (right - left) == pytest.approx(12_345 / 30_000, abs=0.01) and y < level - 150


def test_time_leaves_out_pauses_and_metrics_are_summed_up(tmp_path, capsys):
    phases = {"data_seconds": 1, "forward_seconds": 3}
    lines = [{"step": 0, "eval_loss": 9.0, "eval_law_loss": 8.0, "time": 1000.5}, line(1, **phases), line(2)]
    lines += [{"step": 2, "eval_loss": 4.0}, line(3, time=5003.0, loss=None), {"step": 3, "eval_loss": 4.5}]
    (run,) = as_json(capsys, write_run(tmp_path / "run", lines, start_times=[1000, 3000, 5000]))["runs"]
    assert (run["seconds"], run["loss"], run["time_shares"]) == (5.0, None, {"data": 0.25, "forward": 0.75})
    assert (run["eval_loss"], run["best_eval_loss"], run["eval_law_loss"]) == (4.5, 4.0, 8.0)


def test_a_line_weighs_as_many_steps_as_it_covers_and_an_old_evaluation_says_so(tmp_path, capsys):
    lines = [{"step": 0, "eval_loss": 9.0}, line(9, forward_seconds=1, checkpoint_seconds=0)]
    run = write_run(tmp_path / "run", [*lines, line(10, forward_seconds=1, checkpoint_seconds=10)])
    (totals,) = as_json(capsys, run)["runs"]
    assert (totals["time_shares"], totals["eval_step"]) == ({"forward": 0.5, "checkpoint": 0.5}, 0)
    assert main(["report", run, "--output", str(tmp_path / "page.html")]) == 0
    assert "5.0000  9.0000 at step 0" in capsys.readouterr().out


def test_what_else_a_glob_matches_is_left_out(tmp_path, capsys):
    run, other = write_run(tmp_path / "run", [line(1)]), tmp_path / "corpus.jsonl"
    other.touch()
    assert main(["report", str(other), run, "--json"]) == 0
    printed = capsys.readouterr()
    assert [one["name"] for one in json.loads(printed.out)["runs"]] == ["run"] and "corpus.jsonl" in printed.err


@pytest.mark.parametrize(
    "lines",
    [
        [],
        [{"step": 0, "eval_loss": 0.0}],
        [line(1, loss=None, grad_norm=None, lr=0.0)],
        [line(1, grad_norm=1e-30), line(2, grad_norm=1e30, loss=math.inf)],
        [{"step": 1, "loss": -1.0}, [1], {"loss": 2}, {"step": 2, "loss": "text"}],
    ],
)
def test_odd_runs_give_a_page(tmp_path, lines):
    run = write_run(tmp_path / "run", lines)
    (tmp_path / "run" / "run.json").write_text('{"format": 1, "program": "pretrain", "finished": null}')
    assert main(["report", run, "--output", str(tmp_path / "page.html")]) == 0
    page = Page(tmp_path / "page.html")
    assert "unfinished" in page.text
    assert not any(value in ("nan", "inf") or "nan," in str(value) for _, tag in page.tags for value in tag.values())


def test_a_run_at_a_url(tmp_path, capsys):
    fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/metrics.jsonl", json.dumps(line(7)).encode())
    assert as_json(capsys, f"memory://{tmp_path.name}")["runs"][0]["step"] == 7


def test_mistakes_are_named_and_no_other_file_is_replaced(tmp_path, capsys):
    run, config = write_run(tmp_path / "run", [line(1)]), tmp_path / "run" / "config.yaml"
    before = config.read_bytes()
    for arguments, message in [
        ([], "RUN"),
        ([run, str(tmp_path / "absent")], "absent is not a run's folder"),
        ([str(tmp_path)], f"such as {run}"),
        ([run, "--output", str(config)], "is not a report"),
        ([run, "--output", run], "is not a report"),
    ]:
        assert main(["report", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert config.read_bytes() == before
    assert [main(["report", run, "--output", str(tmp_path / "page.html")]) for _ in range(2)] == [0, 0]


@pytest.mark.integration
def test_a_report_imports_no_torch(tmp_path):
    arguments = ["report", write_run(tmp_path / "run", [line(1)]), "--output", str(tmp_path / "page.html")]
    code = f"import sys; from pretrain.main import main; sys.exit(main({arguments}) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


def phased_run(folder, long_length=512):
    """The second phase swaps the sources' numbers, and the third has not begun."""
    settings = {"data": {"train": ["/data/web", "/data/books"], "max_length": 128}}
    long = {"name": "long", "steps": 100, "data": {"train": ["/data/books", "/data/web"], "max_length": long_length}}
    settings["phases"] = [{"name": "main", "steps": 300}, long, {"name": "decay", "steps": 9}]
    lines = [line(step, phase="main", loss=2.0) for step in range(1, 301)]
    lines += [{"step": 300, "phase": "main", "eval_loss": 1.5, "eval_source_0_loss": 1.0, "eval_source_1_loss": 2.0}]
    lines += [line(step, phase="long", loss=6.0, tokens=400 * step - 90_000) for step in range(301, 401)]
    lines += [{"step": 400, "phase": "long", "eval_loss": 3.5, "eval_source_0_loss": 4.0, "eval_source_1_loss": 3.0}]
    return write_run(folder, lines, settings, start_times=[1000])


def test_each_phase_has_its_own_totals_and_a_source_keeps_its_name(tmp_path, capsys):
    found = as_json(capsys, phased_run(tmp_path / "a"), phased_run(tmp_path / "b", 256))
    run, keys = found["runs"][0], ("name", "first_step", "steps", "tokens", "seconds", "loss", "eval_loss")
    assert [[phase[key] for key in keys] for phase in run["phases"]] == [
        ["main", 1, 300, 30_000, 300, 2.0, 1.5],
        ["long", 301, 100, 40_000, 100, 6.0, 3.5],
        ["decay", None, 0, 0, 0, None, None],
    ]
    assert run["phases"][0]["source_losses"] == {"/data/web": 1.0, "/data/books": 2.0}
    assert (run["source_losses"], run["best_eval_loss"]) == ({"/data/web": 3.0, "/data/books": 4.0}, 3.5)
    assert found["differences"] == {"phases.long.data.max_length": [512, 256]}

    assert main(["report", str(tmp_path / "a"), str(tmp_path / "b"), "--output", str(tmp_path / "page.html")]) == 0
    for text in (capsys.readouterr().out, Page(tmp_path / "page.html").text):
        assert all(word in text for word in ("301 to 400", "decay", "books", "differ in their data.max_length"))
        assert "eval_source_0_loss" not in text


def test_no_point_of_a_curve_averages_over_a_boundary(tmp_path):
    assert main(["report", phased_run(tmp_path / "run"), "--output", str(tmp_path / "page.html")]) == 0
    page = Page(tmp_path / "page.html")
    first, second = page.charts["loss by steps"]["polyline"]
    assert [len({y for _, y in points}) for points in (first, second)] == [1, 1] and second[0][1] < first[0][1]
    marks = [float(tag["x1"]) for name, tag in page.tags if name == "line" and tag.get("class") == "phase"]
    assert first[-1][0] < marks[0] < second[0][0]
    assert marks[1] == pytest.approx(charts.LEFT + (charts.RIGHT - charts.LEFT) * 3 / 7, abs=0.1)  # by tokens
    assert len(page.charts["books by steps"]["polyline"]) == 2
