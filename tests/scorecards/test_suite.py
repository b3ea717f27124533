import math

import pytest

from pretrain import UserError
from pretrain.config.parsing import apply_arguments
from pretrain.scorecards.rate_search import search_around
from pretrain.scorecards.suite import read_suite
from tests.support.workspace import ROOT


def tasks_of(folder, text, *flags, seeds=None):
    (folder / "suite.yaml").write_text(text)
    suite = read_suite(folder / "suite.yaml", lambda experiment: apply_arguments(experiment, flags), seeds)
    return {task.name: task for task in suite.tasks}


def test_a_task_overrides_the_suite_and_a_flag_overrides_both(tmp_path):
    text = """
    epochs: 2
    seeds: 5
    batch: {sequences: 8}
    tasks:
      one: {train: data/*.csv, examples_per_class: 10}
      two: {train: /a.csv, steps: 7, seeds: 2, learning_rates: [1e-4], batch.sequences: 4, optimizer: {name: muon}}
    """
    one, two = tasks_of(tmp_path, text, "--optimizer.name=sgd").values()
    assert (one.train, two.train) == ([f"{tmp_path}/data/*.csv"], ["/a.csv"])
    assert (one.seeds, one.learning_rates, two.seeds, two.learning_rates) == (5, None, 2, [1e-4])
    facts = [
        (e.epochs, e.steps, e.batch.sequences, e.data.examples_per_class) for e in (one.experiment, two.experiment)
    ]
    assert facts == [(2, None, 8, 10), (None, 7, 4, None)]
    assert two.experiment.optimizer.name == "sgd"
    assert tasks_of(tmp_path, text, seeds=1)["two"].seeds == 1


def test_a_tasks_own_rates_win_over_the_rate_for_all_tasks(tmp_path):
    text = "optimizer.lr: 0.1\ntasks: {one: {train: x}, two: {train: x, learning_rates: [0.2, 0.3]}}"
    for flags, rates in ([], [0.1, None]), (["--optimizer.lr=0.4"], [0.4, 0.4]):
        assert [task.experiment.optimizer.lr for task in tasks_of(tmp_path, text, *flags).values()] == rates


def test_glue_is_one_line(tmp_path):
    for name in ("CoLA", "MNLI", "STS-B", "diagnostic"):
        (tmp_path / "glue_data" / name).mkdir(parents=True)
    tasks = tasks_of(tmp_path, "glue: glue_data\ntasks: {cola: {epochs: 9}}")
    found = {name: (task.metric, task.test[0].split("glue_data/")[1], task.validation) for name, task in tasks.items()}
    assert found == {
        "cola": ("matthews", "CoLA/dev.tsv", []),
        "sts-b": ("spearman", "STS-B/dev.tsv", []),
        "mnli-matched": ("accuracy", "MNLI/dev_matched.tsv", []),
        "mnli-mismatched": ("accuracy", "MNLI/dev_mismatched.tsv", []),
    }
    assert [task.experiment.epochs for task in tasks.values()] == [9, None, None, None]
    assert list(tasks_of(tmp_path, "glue: [glue_data/CoLA]")) == ["cola"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task: {a: {train: x}}", "Did you mean tasks"),
        ("tasks: {a: {trian: x}}", "(?s)task a: .*Did you mean train"),
        ("tasks: {a: {train: x, valdation: y}}", "Did you mean validation"),
        ("tasks: {a: {train: x, optimizer: {lrr: 1}}}", "Did you mean optimizer.lr"),
        ("tasks: {a: {train: x, seeds: many}}", "seeds must be a whole number"),
        ("tasks: {a: {train: x, minimal_pairs: y}}", "exactly one"),
        ("tasks: {a: {train: x, data.eval: y}}", "data.eval cannot be set"),
        ("tasks:\n  a: {train: x}\n  a: {train: y}", "line 3: a is already on line 2"),
        ("tasks: [a, b]", "a name and its keys"),
        ("tasks: {a: {train: *.csv}}", "line 1"),
        ("glue: .", "none of GLUE's tasks"),
        ("epochs: 3", "no tasks"),
    ],
)
def test_mistakes_are_explained(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        tasks_of(tmp_path, text)


def test_the_benchmarks_suite_names_files_that_exist(shared, tmp_path):
    (tmp_path / "shared").symlink_to(shared)
    (folder := tmp_path / "pretrain" / "benchmarks").mkdir(parents=True)
    tasks = tasks_of(folder, (ROOT / "benchmarks" / "suite.yaml").read_text(), f"--data.cache={tmp_path}/cache")
    assert len(tasks) == 5
    assert all(any(task.contents("test").values()) for task in tasks.values())


@pytest.mark.parametrize(
    ("peak", "diverges_from", "rates", "best", "is_at_edge"),
    [
        (1e-4, 1, [3.3e-5, 1e-4, 3e-4], 1e-4, False),
        (8e-4, 1, [3.3e-5, 1e-4, 3e-4, 9e-4, 2.7e-3], 9e-4, False),
        (1, 9e-4, [3.3e-5, 1e-4, 3e-4, 9e-4], 3e-4, False),
        (1, 3e-5, [3.7e-6, 1.1e-5, 3.3e-5, 1e-4, 3e-4], 1.1e-5, False),
        (1, 1, [3.3e-5, 1e-4, 3e-4, 9e-4, 2.7e-3, 8.1e-3], 8.1e-3, True),
        (1, 0, [1.2e-6, 3.7e-6, 1.1e-5, 3.3e-5, 1e-4, 3e-4], None, False),
    ],
)
def test_the_grid_grows_towards_the_best_rate(peak, diverges_from, rates, best, is_at_edge):
    ranks = {}
    while (search := search_around(1e-4, ranks.get)).untried:
        ranks |= {rate: () if rate >= diverges_from else (-abs(math.log(rate / peak)),) for rate in search.untried}
    assert (sorted(ranks), search.best, search.is_at_edge) == (rates, best, is_at_edge)
