"""Float targets and losses that span a step, against plain PyTorch loops on the stock model."""

import math
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from pretrain.engine.engine import Engine
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.objectives.scoring import ModelWithLoss
from tests.objectives.custom import BAG, Contrastive, in_batch_loss
from tests.support import stages
from tests.support.processes import train_on_two_ranks
from tests.support.workspace import SHAPE, engine_json

STEPS, SEQUENCES, LR = 3, 5, 0.05
SETTINGS = {"steps": STEPS, "eval_every": STEPS, "batch__sequences": SEQUENCES, "data__holdout": 0.15}
SETTINGS |= {"optimizer__name": "sgd", "optimizer__lr": LR, "optimizer__weight_decay": 0}
SETTINGS |= {"schedule__name": "constant", "schedule__warmup": 0}


def settings(objective, stage=0, micro_batches=3):
    deepspeed = engine_json(stage, gradient_accumulation_steps=micro_batches, gradient_clipping=0)
    return SETTINGS | {"objective__name": f"tests.objectives.custom.{objective}", "deepspeed": deepspeed}


def set_up(workspace, **more):
    return stages.set_up(workspace.experiment(**more))


def step_examples(setup, step):
    return [setup.data.train_examples.build(*setup.data.order.at(SEQUENCES * step + n)) for n in range(SEQUENCES)]


def contrastive_loss(model, examples):
    pairs, logits = [], []
    for example in examples:
        halves = torch.tensor(example.input_ids)[None].tensor_split([example.second_segment], dim=1)
        outputs = [model(half, output_hidden_states=True) for half in halves]
        pairs.append(torch.stack([output.hidden_states[-1][0, 0] for output in outputs]))
        logits.append(torch.cat([output.logits[0] for output in outputs])[example.targets["mlm"].positions])
    first_tokens, masked = (
        torch.tensor(np.concatenate([example.targets[term].labels for example in examples]))
        for term in ("pairs", "mlm")
    )
    masked_lm_loss = functional.cross_entropy(torch.cat(logits), masked)
    return in_batch_loss(torch.stack(pairs), first_tokens) / len(examples) + masked_lm_loss


def bag_loss(model, examples):
    logits = torch.stack([model(torch.tensor(example.input_ids)[None]).logits[0, 0, :BAG] for example in examples])
    labels = torch.tensor(np.concatenate([example.targets["bag"].labels for example in examples]))
    return functional.binary_cross_entropy_with_logits(logits, labels) * BAG


def assert_equals_plain_loop(workspace, name, objective):
    setup = set_up(workspace, **settings(objective))
    loss_of = {"Contrastive": contrastive_loss, "BagOfWords": bag_loss}[objective]
    model = transformers.BertForMaskedLM(transformers.BertConfig(**setup.inputs.config.to_diff_dict()))
    model.load_state_dict(setup.model.stock.state_dict())
    optimizer, losses, norms = torch.optim.SGD(model.parameters(), LR), [], []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, step_examples(setup, step))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())
        optimizer.step()
    assert workspace.series(name) == pytest.approx(losses, rel=1e-5)
    assert workspace.series(name, "grad_norm") == pytest.approx(norms, rel=1e-4)
    weights = workspace.weights(name)
    torch.testing.assert_close(weights, {key: model.state_dict()[key] for key in weights}, rtol=0, atol=1e-5)
    validation = setup.data.eval_examples
    expected = loss_of(model, [validation.build(index, 0) for index in range(len(validation))]).item()
    assert workspace.series(name, "eval_loss")[-1] == pytest.approx(expected, rel=1e-5)
    accuracies = {key for line in workspace.lines(name, "step") for key in line if key.endswith("accuracy")}
    assert accuracies == ({"mlm_accuracy", "eval_mlm_accuracy"} if objective == "Contrastive" else set())


@pytest.mark.parametrize("objective", ["Contrastive", "BagOfWords"])
@pytest.mark.parametrize("micro_batches", [2, SEQUENCES + 1])
def test_micro_batches_equal_a_plain_loop(workspace, objective, micro_batches):
    workspace.train(**settings(objective, micro_batches=micro_batches))
    assert_equals_plain_loop(workspace, "run", objective)


ON_TWO_RANKS = [("Contrastive", 0), ("Contrastive", 1), ("Contrastive", 2), ("Contrastive", 3), ("BagOfWords", 3)]


@pytest.fixture(scope="module")
def two_ranks(module_workspace):
    """Five sequences go into six micro-batches, so the ranks hold different numbers of rows."""
    jobs = [{"flags": module_workspace.flags(f"{o}-{stage}", **settings(o, stage))} for o, stage in ON_TWO_RANKS]
    train_on_two_ranks(module_workspace.folder, jobs)
    return module_workspace


@pytest.mark.integration
@pytest.mark.parametrize(("objective", "stage"), ON_TWO_RANKS)
def test_two_ranks_equal_a_plain_loop(two_ranks, objective, stage):
    assert_equals_plain_loop(two_ranks, f"{objective}-{stage}", objective)


def engine_of(setup):
    model_with_loss = ModelWithLoss(setup.model, setup.inputs.objective)
    return closing(Engine(model_with_loss, setup.settings, setup.experiment.optimizer, setup.ranks))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_with_dropout_the_cached_gradient_is_that_of_one_graph_over_all_micro_batches(workspace, checkpointing):
    setup = set_up(
        workspace, **settings("Contrastive"), model__overrides=SHAPE, model__activation_checkpointing=checkpointing
    )
    objective, examples = setup.inputs.objective, step_examples(setup, 0)
    batches = [PackedBatch.of(part, objective.terms) for part in (examples[:2], examples[2:])]
    predictions, loss, counts = [], 0, []
    for number, batch in enumerate(batches, start=1):
        torch.manual_seed(number)  # as the engine seeds a micro-batch, in a step with the seed 0
        predictions.append(objective.head.predict(setup.model, batch))
    for term in objective.terms:
        labels = torch.cat([batch.targets[term].labels for batch in batches])
        loss += objective.summed_loss(term, torch.cat([one[term] for one in predictions]), labels) / len(labels)
        counts.append(len(labels))
    loss.backward()
    expected = [(parameter - LR * parameter.grad).detach() for parameter in setup.model.parameters()]
    setup.model.zero_grad()
    with engine_of(setup) as engine:
        torch.manual_seed(0)
        assert engine.step(batches, counts, LR, False).scores.loss == pytest.approx(loss.item(), rel=1e-5)
        torch.testing.assert_close(list(setup.model.parameters()), expected, rtol=0, atol=1e-6)


def test_an_infinite_step_loss_skips_the_step(workspace, monkeypatch):
    setup = set_up(workspace, **settings("Contrastive"))
    monkeypatch.setattr("tests.objectives.custom.in_batch_loss", lambda *rows: in_batch_loss(*rows) + math.inf)
    with engine_of(setup) as engine:
        assert engine.step([PackedBatch.of(step_examples(setup, 0), Contrastive.terms)], [1, 1], LR, False).skipped


@pytest.mark.parametrize(
    ("labels", "dtype", "shape"),
    [
        ([np.array([0.1]), np.array([0.2])], torch.float64, (2,)),
        ([[], np.ones((1, 3), np.float16)], torch.float16, (1, 3)),
        ([np.ones((0, 3), np.float32)], torch.float32, (0, 3)),
        ([np.array([7], np.uint16), [], [8]], torch.int64, (2,)),
        ([[]], torch.int64, (0,)),
    ],
)
def test_float_labels_keep_their_dtype_and_integers_become_int64(labels, dtype, shape):
    examples = [Example(np.arange(2), {"term": Targets([0] * len(one), one)}) for one in labels]
    positions, packed = PackedBatch.of(examples, ["term"]).targets["term"]
    assert (positions.dtype, packed.dtype, packed.shape) == (torch.int64, dtype, shape)
    assert packed.tolist() == [label for one in labels for label in np.asarray(one).tolist()]
