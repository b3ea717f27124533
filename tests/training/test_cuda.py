"""Whole runs on a GPU, against fp32 on the CPU. Each is a process, since a process keeps to one device."""

import sys

import pytest

from tests.support.processes import run
from tests.support.workspace import NO_DROPOUT, SHAPE, engine_json

pytestmark = [pytest.mark.integration, pytest.mark.gpu]

# Large first weights, so that a wrong mask or position moves the loss. The vocabulary is one that has to be padded.
FIELDS = SHAPE | NO_DROPOUT | {"hidden_size": 64, "initializer_range": 0.2, "vocab_size": 99}
MODELS = {"bert-tiny": FIELDS, "modernbert-tiny": FIELDS | {"local_attention": 8, "pad_token_id": 0}}
TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 3e-3}
LAYOUTS = [("fp32", 0), ("bf16", 0), ("bf16", 1), ("bf16", 3), ("fp16", 0), ("fp16", 2)]


def check_against_the_cpu(workspace, device, model, precision, stage, **more):
    settings = {"model__name": model, "model__overrides": MODELS[model], "steps": 8, "eval_every": 8}
    settings |= {"data__holdout": 0.1, "optimizer__lr": 1e-3}
    workspace.train("expected", **settings)
    low_scale = {"fp16": {"enabled": True, "initial_scale_power": 8}} if precision == "fp16" else {}
    settings |= {"deepspeed": engine_json(stage, precision, gradient_accumulation_steps=2, **low_scale)}
    done = run([sys.executable, "-m", "pretrain", *workspace.flags(device=device, **settings, **more)])
    assert done.returncode == 0, done.stdout
    assert not any(words in done.stdout for words in ("kernel is not used", "is turned off", "runs padded"))
    for key in ("loss", "eval_loss"):
        assert workspace.series(key=key) == pytest.approx(workspace.series("expected", key), rel=TOLERANCE[precision])
    assert all(line["forward_seconds"] > 0 and not line["skipped_steps"] for line in workspace.lines())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("precision", "stage"), LAYOUTS)
def test_a_run_has_the_losses_of_the_cpu(workspace, model, precision, stage):
    check_against_the_cpu(workspace, "cuda", model, precision, stage)


@pytest.mark.parametrize("model", MODELS)
def test_so_has_a_compiled_one(workspace, model):
    check_against_the_cpu(workspace, "cuda", model, "bf16", 1, model__compile=True)
