from collections import Counter

import pytest
from hypothesis import given, settings, strategies

from pretrain import UserError
from pretrain.data.stream.mixing import Mixture
from pretrain.data.stream.order import Stream
from tests.support.processes import Job
from tests.support.reference import train_plainly
from tests.support.workspace import StopAfter, write_jsonl


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    strategies.lists(strategies.tuples(strategies.integers(1, 9), strategies.floats(0.01, 10)), min_size=2, max_size=5)
)
def test_each_source_keeps_its_fraction_and_its_own_order(sources):
    sizes, weights = zip(*sources, strict=True)
    mixture, taken = Mixture([Stream(size, seed) for seed, size in enumerate(sizes)], weights), Counter()
    for position in range(300):
        example, epoch = mixture.at(position)
        source = mixture.source_of(example)
        assert (example - sum(sizes[:source]), epoch) == Stream(sizes[source], source).at(taken[source])
        taken[source] += 1
        expected = [(position + 1) * weight / sum(weights) for weight in weights]
        assert [taken[n] for n in range(len(sizes))] == pytest.approx(expected, abs=len(sizes))
    assert mixture.source_epochs_at(300) == pytest.approx([taken[n] / size for n, size in enumerate(sizes)])


@pytest.mark.parametrize(("temperature", "small_fraction"), [(1, 1 / 101), (2, 1 / 11), (1e9, 1 / 2)])
def test_temperature_evens_out_sizes_at_any_position(temperature, small_fraction):
    mixture = Mixture.by_temperature([Stream(10**12, 0), Stream(10**10, 1)], temperature)
    taken = [mixture.source_of(mixture.at(10**15 + position)[0]) for position in range(1000)]
    assert sum(taken) == pytest.approx(1000 * small_fraction, abs=1)


@pytest.fixture
def mixed(workspace):
    small = write_jsonl(workspace.folder / "small.jsonl", ["ban bat den"] * 4)
    return {"data__train": [str(workspace.corpus), str(small)], "data__weights": [1, 3], "data__holdout": 0}


def test_a_mixed_run_reports_each_source_and_resumes(workspace, mixed, capsys):
    mixed |= {"schedule__warmup": 0}
    workspace.train(callbacks=[StopAfter(2)], **mixed)
    assert "small.jsonl: 75.0% of the sequences, 12 tokens" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"data\.weights was"):
        workspace.train(**mixed | {"data__weights": [1, 1]})
    workspace.train(**mixed)
    assert workspace.series() == pytest.approx(train_plainly(workspace.experiment(**mixed)).losses, abs=1e-5)
    for line in workspace.lines():
        assert (line["source_1_tokens"], line["source_1_epoch"]) == (line["step"] * 6 * 5, line["step"] * 6 / 4)
        assert line["source_0_tokens"] + line["source_1_tokens"] == line["tokens"]


@pytest.mark.integration
def test_two_ranks_mix_as_one_does(workspace, mixed):
    job = Job(workspace.folder, workspace.flags("two", **mixed), ranks=2)
    workspace.train(**mixed)
    assert job.statuses() == [0, 0], job.output
    assert workspace.series("two") == pytest.approx(workspace.series(), abs=1e-5)
    assert workspace.series("two", "source_0_tokens") == workspace.series(key="source_0_tokens")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data__weights": [1]}, "1 numbers, and data.train 2 entries"),
        ({"data__weights": [1, 0]}, "numbers above 0"),
        ({"data__temperature": 2}, "Both data.weights and data.temperature"),
    ],
)
def test_a_mix_that_makes_no_sense_is_refused(workspace, mixed, change, message):
    with pytest.raises(UserError, match=message):
        workspace.train(**mixed | change)
