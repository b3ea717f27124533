import math

import pytest
import torch
import transformers

from pretrain import Experiment, UserError
from pretrain.config.durations import Duration, Progress
from pretrain.engine.schedules import Schedule

PEAK, TOTAL, WARMUP = 1e-3, 50, 10


def lr_curve(name, length=None, **settings):
    experiment = Experiment()
    experiment.optimizer.lr = PEAK
    vars(experiment.schedule).update({"name": name, "warmup": WARMUP} | settings)
    schedule = Schedule(experiment, length or Duration(TOTAL, "steps"))
    return [schedule(Progress(step, 4 * step, 100 * step)) for step in range(TOTAL)]


@pytest.mark.parametrize(
    ("name", "settings", "theirs", "arguments"),
    [
        ("linear", {}, "linear", {}),
        ("cosine", {}, "cosine", {}),
        ("cosine_with_restarts", {"cycles": 3}, "cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", {"power": 2.0}, "polynomial", {"power": 2.0}),
        ("constant", {}, "constant", {}),
        ("constant_with_warmup", {}, "constant_with_warmup", {}),
        ("inverse_sqrt", {}, "inverse_sqrt", {}),
        ("wsd", {"decay": 0.3}, "warmup_stable_decay", {"num_decay_steps": 15, "decay_type": "linear"}),
    ],
)
def test_schedules_equal_those_of_transformers(name, settings, theirs, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], PEAK)
    scheduler = transformers.get_scheduler(theirs, optimizer, WARMUP, TOTAL, arguments)
    expected = [PEAK * scheduler.lr_lambdas[0](step) for step in range(TOTAL)]
    assert lr_curve(name, **settings) == pytest.approx(expected, abs=1e-15)


def test_tri_stage_rises_holds_and_falls_to_a_twentieth():
    found = lr_curve("tri_stage")
    assert [found[0], found[5], found[10], found[25]] == pytest.approx([PEAK / 100, PEAK * 0.505, PEAK, PEAK])
    assert found[49] == pytest.approx(PEAK * math.exp(math.log(0.05) * 24 / 25))


@pytest.mark.parametrize("length", [Duration(50, "steps"), Duration(200, "examples"), Duration(5000, "tokens")])
@pytest.mark.parametrize("warmup", [10, 0.2, "1k tokens", "10 steps"])
def test_any_units_give_the_same_curve(length, warmup):
    assert lr_curve("wsd", length, warmup=warmup, decay="1500 tokens") == pytest.approx(lr_curve("wsd", decay=15))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2B tokens", Duration(2e9, "tokens")),
        ("1.5k steps", Duration(1500, "steps")),
        ("1e6 tokens", Duration(1e6, "tokens")),
        ("30 minutes", Duration(1800, "seconds")),
        ("1 Hour", Duration(3600, "seconds")),
        ("2T tokens", Duration(2e12, "tokens")),
    ],
)
def test_durations_are_read_as_people_write_them(text, expected):
    assert Duration.parse(text, "key", allow_time=True) == expected


@pytest.mark.parametrize("setting", ["30m", "soon", "5 minutes", -1, 2.5, math.inf, math.nan])
def test_unclear_durations_are_refused(setting):
    with pytest.raises(UserError, match=r"schedule\.warmup"):
        lr_curve("linear", warmup=setting)
