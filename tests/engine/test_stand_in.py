"""Every objective's step on a stand-in for a GPU: no devices are mixed, and the host waits only where planned."""

from contextlib import ExitStack

import pytest
import torch
from torch.nn import functional

from pretrain.engine.optimizers import OPTIMIZERS
from pretrain.engine.updates import DirectUpdate
from pretrain.models.batch import PackedBatch
from pretrain.models.optimized import cuda
from pretrain.models.optimized.linear import PaddedLinear
from pretrain.objectives import OBJECTIVES
from pretrain.objectives.builtin.mlm import MaskedLM
from tests.support import stages
from tests.support.objectives import settings_for
from tests.support.stand_in import MixedDevices, StandIn, engine_on_stand_in
from tests.support.workspace import NO_DROPOUT, PIECES, SHAPE, engine_json

pytestmark = pytest.mark.slow

ONCE_A_STEP = {"tolist in DirectUpdate.apply": 1}
# The families that run padded ask once in a pass whether any row has padding. DeBERTa copies a number instead.
HAS_PADDING = ("item in _ignore_bidirectional_mask_sdpa", "item in _ignore_causal_mask_sdpa")
IN_STOCK_CODE = dict.fromkeys(["bart", "marian", "megatron-bert", "pegasus", "t5"], HAS_PADDING)
IN_STOCK_CODE["deberta-v2"] = ("a copy from the host in make_log_bucket_position",)
FAMILIES = ["roberta", "xlm-roberta", "distilbert", "albert", "electra", "modernbert", "prenorm-bert", "deberta-v2"]
CASES = [
    *((objective, None) for objective in OBJECTIVES),
    *(("mlm", f"{family}-tiny") for family in FAMILIES),
    ("cls", "modernbert-tiny"),
    ("cls", "deberta-v2-tiny"),
]


def run_on_stand_in(workspace, objective="mlm", preset=None, kernel="flash", precision="bf16", **more):
    """The second step, of two micro-batches of which one is a filler, and an evaluation. Gives each one's stand-in."""
    settings = settings_for(workspace, objective, preset) | {"deepspeed": engine_json(0, precision)} | more
    if kernel != "efficient":  # which takes no dropout
        settings["model__overrides"] = {k: v for k, v in settings["model__overrides"].items() if k not in NO_DROPOUT}
    setup = stages.set_up(workspace.experiment(**settings))
    task, autocast = setup.inputs.objective, setup.settings.dtype if setup.settings.autocast else None
    examples = [setup.data.train_examples.build(*setup.data.order.at(position)) for position in range(3)]
    batches = [PackedBatch.of(examples, task.terms), PackedBatch.of([task.filler()], task.terms)]
    with ExitStack() as resources:
        engine = engine_on_stand_in(setup, kernel, resources)
        with StandIn(autocast):  # in which an optimizer may copy its state to the device
            engine.step(batches[:1], [1] * len(task.terms), 1e-3, count_correct=True)
        with StandIn(autocast) as step, step.counting(DirectUpdate, "apply") as step.update:
            engine.step(batches, [1] * len(task.terms), 1e-3, count_correct=True)
        with StandIn(autocast) as evaluation:
            engine.evaluate(batches[:1])
    return setup.model, step, evaluation


def unplanned(device, model):
    planned = IN_STOCK_CODE.get(model.stock.config.model_type, ())
    return {place: count for place, count in device.synchronisations.items() if place not in planned}


@pytest.mark.parametrize(("objective", "preset"), CASES)
def test_the_host_waits_only_where_planned(module_workspace, objective, preset):
    model, step, evaluation = run_on_stand_in(module_workspace, objective, preset)
    assert unplanned(step, model) == ONCE_A_STEP
    assert unplanned(evaluation, model) == {"tolist in Engine.evaluate": 1}
    assert step.operators["_fused_adamw_"]
    assert bool(step.operators["_flash_attention_backward"]) == (model.is_packed and objective != "prefixlm")


@pytest.mark.parametrize(
    ("kernel", "precision", "preset", "operator"),
    [
        ("efficient", "fp32", "bert-tiny", "_efficient_attention_backward"),
        ("efficient", "fp16", "modernbert-tiny", "_efficient_attention_backward"),
        ("sdpa", "fp16", "gpt2-tiny", "_scaled_dot_product_efficient_attention_backward"),
        ("plain", "fp32", "bert-tiny", "_softmax_backward_data"),
    ],
)
def test_so_it_does_with_the_other_kernels_and_recomputed_layers(module_workspace, kernel, precision, preset, operator):
    odd = module_workspace.folder / "odd.txt"
    odd.write_text("\n".join([*PIECES, "odd"]))
    objective, more = "lm" if "gpt2" in preset else "mlm", {"model__activation_checkpointing": True}
    more["tokenizer__name"] = str(odd)
    model, step, _ = run_on_stand_in(module_workspace, objective, preset, kernel, precision, **more)
    assert unplanned(step, model) == ONCE_A_STEP
    assert step.operators[operator] and type(model.stock.get_output_embeddings()) is PaddedLinear


@pytest.mark.parametrize(
    ("preset", "more"),
    [("bert-tiny", set()), ("modernbert-tiny", {"attention.rotate"})],
)
def test_so_it_does_with_the_fused_kernels(module_workspace, monkeypatch, preset, more):
    launched = set()
    monkeypatch.setattr(cuda, "run", lambda name, *_, **__: launched.add(name))
    shape = SHAPE | {"hidden_size": 32}
    model, step, _ = run_on_stand_in(module_workspace, "mlm", preset, "triton", model__overrides=shape)
    assert unplanned(step, model) == ONCE_A_STEP
    assert launched >= {"attention.backward_to_queries", "norm.backward", "cross_entropy.backward", *more}


@pytest.mark.parametrize("optimizer", sorted(OPTIMIZERS.keys() - {"adamw"}))
def test_so_it_does_with_the_other_optimizers(module_workspace, optimizer):
    model, step, _ = run_on_stand_in(module_workspace, optimizer__name=optimizer)
    assert unplanned(step, model) == ONCE_A_STEP


def update_of(workspace, layers, stage, precision="bf16", **settings):
    """The operators from the last backward pass to the next step. Widths change none of them."""
    shape = SHAPE | {"num_hidden_layers": layers}
    settings |= {"model__name": "bert-base", "model__overrides": shape, "deepspeed": engine_json(stage, precision)}
    model, step, _ = run_on_stand_in(workspace, **settings)
    assert unplanned(step, model) == ONCE_A_STEP
    return step.update


@pytest.mark.parametrize(("stage", "precision"), [(1, "bf16"), (1, "fp16"), (1, "fp32"), (0, "fp32")])
def test_the_update_of_bert_base_has_few_operators_and_its_step_waits_once(module_workspace, stage, precision):
    update = update_of(module_workspace, 12, stage, precision)
    assert update["_fused_adamw_"] == 2 and update.total() < 20


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("optimizer", ["bertadam", "lamb", "stable_adamw", "muon"])
def test_more_layers_add_no_operators_to_the_update(module_workspace, optimizer, stage):
    few, more = (update_of(module_workspace, layers, stage, optimizer__name=optimizer) for layers in (1, 2))
    assert few == more and few["_fused_adamw_"]
    assert few.total() < (110 if optimizer == "muon" else 80)


def run_with_loss(workspace, monkeypatch, fault):
    def summed_loss(objective, term, logits, labels):
        fault(logits, labels)
        return logits.float().sum()

    monkeypatch.setattr(MaskedLM, "summed_loss", summed_loss)
    return run_on_stand_in(workspace)


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda logits, labels: labels.sum().item(), "item"),
        (lambda logits, labels: 1 if labels.any() else 0, "item"),
        (lambda logits, labels: labels.tolist(), "tolist"),
        (lambda logits, labels: labels.nonzero(), "nonzero"),
        (lambda logits, labels: logits[labels > 0], "a boolean mask"),
        (lambda logits, labels: labels.cpu(), "a copy to the host"),
        (lambda logits, labels: torch.ones(2).to(labels.device), "a copy from the host"),
        (lambda logits, labels: torch.tensor([1, 2], device=labels.device), "a copy from the host"),
        (lambda logits, labels: labels.new_tensor([1, 2]), "a copy from the host"),
        (lambda logits, labels: logits[:, [0, 1]], "a copy from the host"),
        (lambda logits, labels: logits[torch.arange(len(labels))], "a copy from the host"),
    ],
)
def test_an_objective_that_makes_the_host_wait_is_caught(module_workspace, monkeypatch, fault, found):
    model, step, _ = run_with_loss(module_workspace, monkeypatch, fault)
    assert unplanned(step, model) == ONCE_A_STEP | {f"{found} in <lambda>": 2}


@pytest.mark.parametrize(
    "fault",
    [
        lambda logits, labels: logits + torch.ones(logits.shape[1]),
        lambda logits, labels: functional.embedding(labels, torch.ones(200, 2)),
        lambda logits, labels: functional.embedding(torch.arange(1), logits),
        lambda logits, labels: logits.index_select(0, torch.arange(1)),
        lambda logits, labels: torch.ones(200)[labels],
        lambda logits, labels: torch.zeros(()).add_(logits.sum()),
    ],
)
def test_an_objective_that_mixes_devices_is_caught(module_workspace, monkeypatch, fault):
    with pytest.raises(MixedDevices):
        run_with_loss(module_workspace, monkeypatch, fault)


def test_cudnn_attention_is_off_in_both_passes_and_back_on_afterwards(workspace, monkeypatch):
    real, states = functional.scaled_dot_product_attention, []

    def attention(query, *arguments, **options):
        states.extend([torch.backends.cuda.cudnn_sdp_enabled()] * query.requires_grad)  # not in the probe
        return real(query, *arguments, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention)
    workspace.train(steps=1, model__activation_checkpointing=True)
    assert set(states) == {False} and torch.backends.cuda.cudnn_sdp_enabled()
