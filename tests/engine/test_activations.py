"""The measured memory of a step, against what autograd saves and what the CPU's allocator really hands out."""

import itertools
import json

import numpy as np
import pytest
import torch

from pretrain.build.packing import pack_with_kernel
from pretrain.config.experiment import ObjectiveConfig
from pretrain.distributed import Ranks
from pretrain.engine.memory.activations import activations_ceiling, measure_activations, peak_of_passes
from pretrain.engine.memory.estimates import ModelState
from pretrain.engine.settings import resolve_settings
from pretrain.main import main
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.building import ModelSource, build_model
from pretrain.models.exporting import EXTRA
from pretrain.objectives import OBJECTIVES
from pretrain.objectives.builtin.mlm import MaskedLM
from pretrain.objectives.scoring import ModelWithLoss
from tests.support import stages
from tests.support.objectives import settings_for
from tests.support.scarcity import always_measure
from tests.support.scorers import VOCABULARY
from tests.support.workspace import NO_DROPOUT, engine_json

pytestmark = pytest.mark.slow


def saved_for_backward(preset, name, rows, length):
    """The bytes of the distinct storages that autograd saves on plain `meta`, in bf16."""
    config = ModelSource.find(preset).config({"vocab_size": 30522}, VOCABULARY)
    objective = OBJECTIVES[name](ObjectiveConfig(), VOCABULARY, length)
    with torch.device("meta"):
        stock = build_model(objective.head_class.model_class(config), config, 0)
        setattr(stock, EXTRA, torch.nn.ModuleDict(objective.head.extra_modules(stock, None)))
    model_with_loss = ModelWithLoss(
        pack_with_kernel(stock.bfloat16(), objective, "flash", torch.device("cuda")), objective
    )
    masked, every = (Targets(np.arange(count), np.arange(count)) for count in (round(0.15 * length), length))
    example = Example(np.arange(length), {"mlm": masked, "noise": masked, "rtd": every})
    storages = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: storages.add(t.untyped_storage()) or t, lambda t: t):
        model_with_loss(PackedBatch.of([example] * rows, objective.terms).to(torch.device("meta")), False)
    return sum(storage.nbytes() for storage in storages - {p.untyped_storage() for p in model_with_loss.parameters()})


@pytest.mark.parametrize(
    ("preset", "objective", "length"),
    [
        ("bert-base", "mlm", 512),
        ("electra-base", "electra", 512),
        ("deberta-v2-base", "mlm", 512),
        ("deberta-v2-base", "mlm", 128),
        ("deberta-v2-large", "mlm", 128),
    ],
)
def test_planned_micro_batches_fit_an_h100_and_use_it(tmp_path, capsys, preset, objective, length):
    flags = [f"--model.name={preset}", f"--objective.name={objective}", f"--data.max_length={length}", "--steps=1"]
    flags += [f"--data.train={tmp_path}/absent", f"--data.cache={tmp_path}", "--batch.sequences=262144"]
    assert main(["plan", *flags, "--gpus=8", "--gpu=h100", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    needed = plan["state_bytes"] + saved_for_backward(preset, objective, plan["micro_tokens"] // length, length)
    assert 40e9 < needed < plan["memory_bytes"] <= 0.8 * 80e9


def set_up(workspace, objective, preset=None, **more):
    settings = settings_for(workspace, objective, preset)
    settings["model__overrides"] = {k: v for k, v in settings["model__overrides"].items() if k not in NO_DROPOUT}
    settings["model__overrides"] |= more.pop("overrides", {})
    experiment = workspace.experiment(**settings | more)
    setup = stages.set_up(experiment)
    return setup, ModelWithLoss(setup.model, setup.inputs.objective)


def really_allocated(model_with_loss, batch, settings):
    model_with_loss.to(settings.weight_dtype)
    with torch.profiler.profile(profile_memory=True) as profile:
        with settings.autocasting(torch.device("cpu")):
            losses, _ = model_with_loss(batch, False)
        losses.sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize(
    ("objective", "preset", "more"),
    [
        ("mlm", "bert-tiny", {"overrides": {"vocab_size": 8000}}),
        ("mlm", "bert-tiny", {"deepspeed": engine_json(0, "bf16")}),
        ("mlm", "modernbert-tiny", {"deepspeed": engine_json(1, "bf16")}),
        ("mlm", "deberta-v2-tiny", {}),
        ("mlm", "bert-tiny", {"model__activation_checkpointing": True, "overrides": {"num_hidden_layers": 6}}),
        ("electra", None, {"overrides": {"vocab_size": 8000}}),
        ("lm", None, {}),
        ("t5", None, {}),
    ],
)
def test_the_peak_is_that_of_a_real_step(module_workspace, objective, preset, more):
    setup, model_with_loss = set_up(module_workspace, objective, preset, data__max_length=64, **more)
    batch = PackedBatch.of([model_with_loss.objective.largest_example()] * 32, model_with_loss.objective.terms)
    measured = measure_activations(model_with_loss, setup.settings, "cpu", 64).at(
        32 * model_with_loss.objective.largest_example().length
    )
    assert measured == pytest.approx(really_allocated(model_with_loss, batch, setup.settings), rel=0.2)


def test_short_rows_of_deberta_are_allowed_for(module_workspace):
    setup, model_with_loss = set_up(module_workspace, "mlm", "deberta-v2-tiny", data__max_length=16)
    short = Example(np.arange(6, 10), {"mlm": Targets(np.array([1]), np.array([7]))})
    real = really_allocated(model_with_loss, PackedBatch.of([short] * 256, ["mlm"]), setup.settings)
    as_full, as_short = (measure_activations(model_with_loss, setup.settings, "cpu", mean).at(1024) for mean in (16, 4))
    assert as_full < 0.8 * real and as_short == pytest.approx(real, rel=0.2)


@pytest.mark.parametrize(
    ("objective", "preset"),
    [*((name, None) for name in OBJECTIVES), ("mlm", "deberta-v2-tiny"), ("mlm", "modernbert-tiny")],
)
def test_no_real_example_outweighs_the_largest_and_the_ceiling_is_far_above(module_workspace, objective, preset):
    setup, model_with_loss = set_up(module_workspace, objective, preset)
    largest, examples = model_with_loss.objective.largest_example(), setup.data.train_examples
    real = [examples.build(index, 0) for index in range(len(examples))]

    def labels(example):
        return sum(len(target.labels) for target in example.targets.values())

    assert max(example.length for example in real) <= largest.length
    assert max(map(labels, real)) <= labels(largest)
    peak = peak_of_passes(
        model_with_loss, PackedBatch.of([largest] * 64, model_with_loss.objective.terms), setup.settings, "cpu"
    )
    assert 0 < 4 * peak < activations_ceiling(model_with_loss).at(64 * largest.length)


def test_a_loss_that_cannot_run_without_values_still_trains(workspace, monkeypatch, capsys):
    always_measure(monkeypatch)
    monkeypatch.setattr(MaskedLM, "summed_loss", lambda _, term, logits, labels: logits[:, labels.unique()].sum())
    assert workspace.train(steps=1).finished
    assert "cannot be measured" in capsys.readouterr().out


@pytest.mark.parametrize("ranks", [1, 8])
def test_what_is_offloaded_takes_no_room_on_the_gpu(workspace, ranks):
    gpus = Ranks(0, ranks, ranks, torch.device("cuda"))
    _, settings = resolve_settings(workspace.experiment(deepspeed="zero3_offload"), gpus, torch.bfloat16)
    small, large = (ModelState(billions * 10**9, 2, settings, gpus).bytes_to_come for billions in (3, 30))
    assert 2e9 < small == large < 5e9  # DeepSpeed keeps up to a billion weights gathered
