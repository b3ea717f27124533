"""Whole runs on a GPU, against fp32 on the CPU. Each is a process, since a process keeps to one device."""

import shutil
import sys

import pytest
import transformers

from tests.support.embeddings import make_pairs, write_encoder, write_records
from tests.support.processes import run
from tests.support.workspace import NO_DROPOUT, SHAPE, engine_json

pytestmark = [pytest.mark.integration, pytest.mark.gpu]

# Large first weights, so that a wrong mask or position moves the loss. The vocabulary is one that has to be padded.
FIELDS = SHAPE | NO_DROPOUT | {"hidden_size": 64, "initializer_range": 0.2, "vocab_size": 99}
MODELS = {"bert-tiny": FIELDS, "modernbert-tiny": FIELDS | {"local_attention": 8, "pad_token_id": 0}}
TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 3e-3}
LAYOUTS = [("fp32", 0), ("bf16", 0), ("bf16", 1), ("bf16", 3), ("fp16", 0), ("fp16", 2)]


def train_on_the_gpu(workspace, name="run", **settings):
    done = run([sys.executable, "-m", "pretrain", *workspace.flags(name, device="cuda", **settings)])
    assert done.returncode == 0, done.stdout
    assert not any(words in done.stdout for words in ("is not used", "are not used", "is turned off", "runs padded"))


def check_against_the_cpu(workspace, model, precision, stage, for_both=None, offload=False, **more):
    settings = {"model__name": model, "model__overrides": MODELS[model], "steps": 8, "eval_every": 8}
    settings |= {"data__holdout": 0.1, "optimizer__lr": 1e-3} | (for_both or {})
    workspace.train("expected", **settings)
    low_scale = {"fp16": {"enabled": True, "initial_scale_power": 8}} if precision == "fp16" else {}
    settings |= {"deepspeed": engine_json(stage, precision, offload, gradient_accumulation_steps=2, **low_scale)}
    train_on_the_gpu(workspace, **settings, **more)
    for key in ("loss", "eval_loss"):
        assert workspace.series(key=key) == pytest.approx(workspace.series("expected", key), rel=TOLERANCE[precision])
    assert all(line["forward_seconds"] > 0 and not line["skipped_steps"] for line in workspace.lines())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("precision", "stage"), LAYOUTS)
def test_a_run_has_the_losses_of_the_cpu(workspace, model, precision, stage):
    check_against_the_cpu(workspace, model, precision, stage)


@pytest.mark.parametrize("model", MODELS)
def test_so_has_a_compiled_one(workspace, model):
    check_against_the_cpu(workspace, model, "bf16", 1, model__compile=True)


@pytest.mark.parametrize("stage", [2, 3])
def test_so_has_an_offloaded_one(workspace, stage):
    check_against_the_cpu(workspace, "bert-tiny", "bf16", stage, offload=True)


@pytest.mark.parametrize("model", MODELS)
def test_so_has_one_with_muon_and_activation_checkpointing(workspace, model):
    check_against_the_cpu(
        workspace, model, "bf16", 1, {"optimizer__name": "muon"}, model__activation_checkpointing=True
    )


@pytest.mark.parametrize("model", MODELS)
def test_so_has_a_contrastive_one(workspace, model):
    pairs = write_records(workspace.folder / "pairs.jsonl", make_pairs(96))
    check_against_the_cpu(workspace, model, "fp16", 1, {"objective__name": "contrastive", "data__train": pairs})


@pytest.mark.parametrize("method", ["logits", "relations"])
def test_so_has_a_student(workspace, method):
    shape = {"hidden_size": 96, "num_attention_heads": 8}  # which makes heads that flash attention does not take
    teacher = write_encoder(workspace.folder / "teacher", auto=transformers.AutoModelForMaskedLM, **shape)
    settings = {"objective__name": "distill", "objective__distillation": method, "teacher__name": teacher}
    settings |= {"tokenizer__name": None, "model__overrides": SHAPE | NO_DROPOUT | {"hidden_size": 64}}
    check_against_the_cpu(workspace, "bert-tiny", "bf16", 1, settings)


def test_a_resumed_run_with_dropout_has_the_same_losses(workspace):
    settings = {"model__overrides": SHAPE | {"hidden_size": 64}, "deepspeed": engine_json(1, "bf16"), "steps": 8}
    settings |= {"checkpoint__every": 4}
    train_on_the_gpu(workspace, **settings)
    whole = workspace.series()
    for folder in (workspace.folder / "run/model", workspace.folder / "run/checkpoints" / workspace.checkpoints()[-1]):
        shutil.rmtree(folder)
    train_on_the_gpu(workspace, **settings)
    assert len(whole) == 8 and workspace.series() == whole
