"""Each check of `doctor --train` fails when the thing that it checks is broken."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pretrain import distributed
from pretrain.doctor import model_checks, speed_check
from pretrain.doctor.reference import judge, largest_error
from pretrain.doctor.scratch import MetricsRecorder, Scratch
from pretrain.doctor.training_checks import training_checks
from pretrain.engine.engine import Engine
from pretrain.engine.state import ShardedState
from pretrain.models import packed
from pretrain.models.attention import kernels
from pretrain.models.batch import Boundaries

pytestmark = pytest.mark.slow


@pytest.fixture
def check(tmp_path):
    checks = training_checks(Scratch(distributed.join("cpu"), tmp_path, str(tmp_path / "runs")))
    return lambda name: next(check for check in checks if check.name == name).run()


def beyond_tolerance(outcome):
    finding, remedy = outcome
    names = re.findall(r"[:,] ([\w ]+) \S+ \(allowed", finding)
    assert bool(remedy) == bool(names), outcome
    return names


def test_a_kernel_that_is_wrong_in_one_precision(check, monkeypatch):
    def leaking_in_bf16(q, k, v, rows, options):
        rows = Boundaries((len(q),), rows.offsets) if q.dtype == torch.bfloat16 else rows
        return kernels.plain(q, k, v, rows, options)

    monkeypatch.setitem(kernels.KERNELS, "sdpa", leaking_in_bf16)
    finding, remedy = check("sdpa attention")
    assert re.findall(r"in (\w+16|fp32)", finding) == ["bf16"]
    assert "model.attention" in remedy


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((6, 1), {"efficient": 1, "sdpa": 1}),
        ((7, 5), {"efficient": 2, "sdpa": 2}),
        ((9, 0), {"flash": 2, "efficient": 3, "sdpa": 3}),
    ],
)
def test_a_gpu_is_asked_only_for_what_its_generation_has(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    kernels = model_checks.supported_kernels(torch.device("cuda"))
    assert {name: len(dtypes) for name, dtypes in kernels.items()} == expected
    assert torch.float32 not in kernels.get("flash", [])


def test_a_local_window_that_is_one_too_wide_for_long_sequences(check, monkeypatch):
    """The probes at a run's start use short sequences, and miss this."""
    reach = Boundaries.reach
    monkeypatch.setattr(Boundaries, "reach", lambda rows, window: reach(rows, window and window + (rows.longest > 128)))
    assert "fp32 gradients" in beyond_tolerance(check("packed modernbert"))
    assert not beyond_tolerance(check("packed bert"))


def test_a_packed_model_whose_backward_pass_alone_is_wrong(check, monkeypatch):
    def forgets_keys(q, k, v, rows, options):
        return kernels.plain(q, k.detach() + 0 * k if rows.longest > 150 else k, v, rows, options)

    monkeypatch.setitem(kernels.KERNELS, "sdpa", forgets_keys)
    wrong = beyond_tolerance(check("packed bert"))
    assert "fp32 gradients" in wrong
    assert "fp32 loss" not in wrong


def test_a_model_that_falls_back_to_padding(check, monkeypatch):
    monkeypatch.setattr(packed, "first_position", lambda _: 1)
    finding, remedy = check("packed bert")
    assert "would train padded" in finding
    assert remedy


def test_a_wrong_gradient_scale_that_clipping_hides_from_the_loss(check, monkeypatch):
    step = Engine.step

    def too_large(engine, batches, counts, lr, count_correct):
        result = step(engine, batches, [count / 2 for count in counts], lr, count_correct)
        return replace(result, scores=replace(result.scores, counts=counts))

    monkeypatch.setattr(Engine, "step", too_large)
    assert beyond_tolerance(check("bf16 ZeRO-2")) == ["gradient norm"]


def test_an_update_that_is_a_little_too_large(check, monkeypatch):
    step, linear = Engine.step, torch.nn.functional.linear
    monkeypatch.setattr(Engine, "step", lambda e, b, counts, lr, count_correct: step(e, b, counts, lr * 1.01, False))
    assert "update" in beyond_tolerance(check("fp32 ZeRO-3"))
    assert torch.nn.functional.linear is linear


def test_a_resume_that_loses_the_moments(check, monkeypatch):
    monkeypatch.setattr(ShardedState, "load_optimizer", lambda *_: None)
    assert "update" in beyond_tolerance(check("resume"))


def test_a_resume_that_starts_over(check, monkeypatch):
    monkeypatch.setattr("pretrain.training.resuming.load_checkpoint", lambda *_: None)
    assert "loss" in beyond_tolerance(check("resume"))


@pytest.fixture
def tiny_workload(monkeypatch):
    monkeypatch.setitem(
        speed_check.WORKLOADS, "cpu", speed_check.Workload("bert-tiny", 4, 64, warm_steps=1, timed_steps=2)
    )


def test_a_speed_run_that_does_not_learn(check, monkeypatch, tiny_workload):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda e, b, counts, lr, count_correct: step(e, b, counts, 0.0, False))
    finding, remedy = check("speed")
    assert "does not learn" in finding
    assert remedy


def test_speed_and_mfu_follow_from_the_tokens_and_the_matmuls_that_pytorch_counts(check, monkeypatch, tiny_workload):
    """On a clock by which a step takes a second."""
    step, seconds, flops = Engine.step, itertools.count(), []

    def counted(*arguments, **options):
        with FlopCounterMode(display=False) as counter:
            result = step(*arguments, **options)
        flops.append(counter.get_total_flops())
        return result

    monkeypatch.setitem(kernels.KERNELS, "sdpa", kernels.plain)  # PyTorch counts these two
    others = {name: row for name, row in packed.OPTIMIZATIONS.items() if name != "linear"}
    monkeypatch.setattr(packed, "OPTIMIZATIONS", others)  # delitem would put it back in another place
    monkeypatch.setattr(Engine, "step", counted)
    monkeypatch.setattr(
        MetricsRecorder, "on_log", lambda self, line: self.lines.append({**line, "time": next(seconds)})
    )
    monkeypatch.setattr(speed_check, "_matmul_peak", lambda *_: 2e9)
    monkeypatch.setattr(speed_check, "_MIN_LOSS_DROP", -1)
    tokens, mfu = re.match(r"(\d+) tokens/s, MFU ([\d.]+)%", check("speed")[0]).groups()
    assert int(tokens) == 4 * 64
    assert float(mfu) / 100 == pytest.approx(flops[-1] / 2e9, rel=0.05)  # whole tokens are masked


def test_a_value_that_is_not_finite_is_no_match():
    for value in (float("nan"), float("inf")):
        assert judge("", {"loss": (largest_error([1.0, value], [1.0, 1.0]), 0.1)}, "remedy")[1] == "remedy"
