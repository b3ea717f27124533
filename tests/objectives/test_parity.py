"""Each objective and family against the stock model on padded rows, and on two ranks against one."""

import dataclasses

import numpy as np
import pytest
import torch

from pretrain.config.objective_settings import unused_keys
from pretrain.models.batch import PackedBatch
from pretrain.objectives import OBJECTIVES
from pretrain.objectives.scoring import ModelWithLoss
from tests.support import stages
from tests.support.objectives import settings_for, stock_loss
from tests.support.processes import train_on_two_ranks
from tests.support.workspace import engine_json

pytestmark = pytest.mark.slow

PACKED = ["bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra", "modernbert"]
PADDED = ["prenorm-bert", "deberta-v2"]
CASES = [
    *((objective, None) for objective in OBJECTIVES if objective != "mlm"),
    *(("mlm", f"{family}-tiny") for family in PACKED + PADDED),
]
CROSSINGS = [
    *(("cls", f"{family}-tiny") for family in PACKED[1:] + PADDED),
    ("cls_mlm", "deberta-v2-tiny"),
    ("tagging", "deberta-v2-tiny"),
    ("regression", "modernbert-tiny"),
    *(("qa", f"{family}-tiny") for family in ("roberta", "distilbert", "modernbert", "deberta-v2")),
    ("albert", "bert-tiny"),
    ("bert", "albert-tiny"),
    ("lm", "bert-tiny"),
    ("lm", "modernbert-tiny"),
    ("prefixlm", "roberta-tiny"),
    ("t5", "bart-tiny"),
    ("mt", "t5-tiny"),
]


def set_up(workspace, objective, preset, **more):
    settings = settings_for(workspace, objective, preset) | more
    settings["model__overrides"] |= (
        {"seq_classif_dropout": 0.0, "qa_dropout": 0.0} if preset == "distilbert-tiny" else {}
    )
    if (objective, preset) == ("regression", "modernbert-tiny"):  # `cls` covers the preset's pooling, by the mean
        settings["model__overrides"] |= {"classifier_pooling": "cls"}
    setup = stages.set_up(workspace.experiment(**settings))
    with torch.no_grad():  # far from uniform attention, so that a wrong mask or position shows
        for parameter in setup.model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape) * parameter.requires_grad
    return setup, [setup.data.train_examples.build(*setup.data.order.at(position)) for position in range(7)]


def gradients(loss, model):
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True), strict=True))


@pytest.mark.parametrize(("objective", "preset"), CASES + CROSSINGS)
def test_loss_and_gradients_equal_the_stock_model_and_sequences_stay_apart(workspace, objective, preset):
    setup, examples = set_up(
        workspace, objective, preset, **{"objective__rtd_weight": 2} if objective == "electra" else {}
    )
    model, task = setup.model, setup.inputs.objective
    family = setup.inputs.source.name.removesuffix("-tiny")
    assert model.is_packed == (family in [*PACKED, "gpt2"])
    assert len({example.length for example in examples}) > 1

    batch = PackedBatch.of(examples, task.terms)
    sums, _ = ModelWithLoss(model, task)(batch, False)
    ours = sum(
        w * total / len(batch.targets[t].labels) for w, total, t in zip(task.weights, sums, task.terms, strict=True)
    )
    our_gradients = gradients(ours, model.stock)
    apart = sum(ModelWithLoss(model, task)(PackedBatch.of([example], task.terms), False)[0] for example in examples)
    if not task.step_terms:
        torch.testing.assert_close(sums, apart, rtol=1e-6, atol=1e-5)
    assert not ModelWithLoss(model, task)(PackedBatch.of([task.filler()], task.terms), True)[0].any()

    for module in model.stock.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "eager"
    theirs = stock_loss(task, model.stock, examples)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    torch.testing.assert_close(gradients(theirs, model.stock), our_gradients, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("objective", "preset"),
    [
        *((name, None) for name in ("lm", "bilm", "prefixlm", "mt", "t5", "gsg", "bart")),
        ("lm", "bert-tiny"),
        ("prefixlm", "modernbert-tiny"),
    ],
)
def test_causal_objectives_cannot_see_their_targets(workspace, objective, preset):
    setup, examples = set_up(workspace, objective, preset)
    task = setup.inputs.objective
    example = max(examples, key=lambda example: len(next(iter(example.targets.values())).labels))
    ((term, (positions, labels)),) = example.targets.items()
    side = "input_ids" if example.decoder_ids is None else "decoder_ids"
    ids = getattr(example, side)
    assert (ids[positions[:-1] + 1] == labels[:-1]).all()
    changed = dataclasses.replace(example, **{side: np.where(np.arange(len(ids)) > positions[1], 50, ids)})
    before, after = (
        task.head.predict(setup.model, PackedBatch.of([one], task.terms))[term] for one in (example, changed)
    )
    assert torch.equal(before[:2], after[:2])
    assert not torch.allclose(before[2:], after[2:])


def test_disentangled_embeddings_keep_the_discriminators_loss_from_the_generator(workspace):
    for disentangled in (False, True):
        setup, examples = set_up(workspace, "electra", None, objective__disentangled=disentangled)
        task = setup.inputs.objective
        (_, detection), _ = ModelWithLoss(setup.model, task)(PackedBatch.of(examples, task.terms), False)
        detection.backward()
        assert setup.model.stock.get_input_embeddings().weight.grad.any()
        assert setup.model.extra("generator").get_input_embeddings().weight.grad.any() != disentangled


VARIANTS = {
    **{f"{objective}-{preset}": (objective, preset, {}) for objective, preset in CASES if preset != "bert-tiny"},
    "disentangled": ("electra", None, {"objective__disentangled": True, "objective__masking": "word"}),
}
SHORT = {"steps": 3, "eval_every": 3, "optimizer__name": "sgd", "optimizer__lr": 0.01, "schedule__warmup": 0}
SHORT |= {"batch__sequences": 5}


def short_run(workspace, name):
    objective, preset, more = VARIANTS[name]
    schedule = {} if "final_mask_rate" in unused_keys(objective) else {"objective__final_mask_rate": 0.4}
    return settings_for(workspace, objective, preset) | SHORT | schedule | more


@pytest.fixture(scope="module")
def two_ranks(module_workspace):
    """Five sequences go into six micro-batches, so each step has a filler. ZeRO-3 is the strictest stage."""
    jobs = []
    for name, (_, preset, _) in VARIANTS.items():
        stage = 3 if preset is None or preset in ("albert-tiny", "deberta-v2-tiny") else 1
        settings = short_run(module_workspace, name) | {"deepspeed": engine_json(stage, gradient_accumulation_steps=3)}
        jobs.append({"flags": module_workspace.flags(name, **settings)})
    train_on_two_ranks(module_workspace.folder, jobs)
    return module_workspace


@pytest.mark.integration
@pytest.mark.parametrize("name", VARIANTS)
def test_two_ranks_with_accumulation_equal_one(two_ranks, name):
    two_ranks.train(f"{name}-alone", **short_run(two_ranks, name))
    for key in ("loss", "grad_norm", "eval_loss", "tokens"):
        assert two_ranks.series(name, key) == pytest.approx(two_ranks.series(f"{name}-alone", key), abs=1e-4)
    torch.testing.assert_close(two_ranks.weights(name), two_ranks.weights(f"{name}-alone"), rtol=0, atol=1e-5)
