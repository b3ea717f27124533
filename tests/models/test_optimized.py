"""Each optimized module gives the outputs and gradients of the code that it replaces."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from pretrain.models.attention.kernels import Options, sdpa
from pretrain.models.batch import Boundaries, Example, PackedBatch, Targets
from pretrain.models.building import ModelSource, build_model, enable_activation_checkpointing
from pretrain.models.flops import flops_per_token
from pretrain.models.optimized import linear
from pretrain.models.optimized.filler import filler_for
from pretrain.models.optimized.linear import OneDnnLinear, PaddedLinear
from pretrain.models.packed import PackedModel
from pretrain.objectives.cross_entropy import count_hits, summed_cross_entropy
from tests.support.objectives import small
from tests.support.reference import padded
from tests.support.scorers import VOCABULARY, make_examples, make_model_with_loss, mean_loss

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def distance(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spread", [1, 300], ids=["usual", "probabilities underflow"])
def test_cross_entropy_over_several_blocks_equals_pytorchs(device, dtype, spread):
    logits = (noise(40, 30_522) * spread).to(device, dtype)
    labels = torch.arange(40, device=device) * 7
    labels[5] = -100
    logits[0, 0] = logits[0].max() + 9  # a sure answer, whose small gradient must not be rounded away
    ours, theirs = logits.clone().requires_grad_(), logits.clone().requires_grad_()
    losses = summed_cross_entropy(ours, labels), functional.cross_entropy(theirs.float(), labels, reduction="sum")
    (sum(losses) * 0.37).backward()
    assert torch.equal(ours, logits)
    torch.testing.assert_close(*losses, rtol=1e-6, atol=0)
    torch.testing.assert_close(summed_cross_entropy(logits, labels), losses[1].detach(), rtol=1e-6, atol=0)
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=max(1e-4, 2 * torch.finfo(dtype).eps), atol=1e-30)


@pytest.mark.parametrize("label", [-1, 3])
def test_cross_entropy_refuses_a_label_that_is_no_class(label):
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        summed_cross_entropy(torch.eye(3), torch.tensor([0, label, 2]))


def test_hits_are_those_of_argmax_even_among_ties():
    logits, labels = noise(500, 4).round(), torch.arange(500) % 4
    assert 0 < count_hits(logits, labels) == (logits.argmax(1) == labels).sum()


def test_a_label_that_is_no_class_is_no_hit():
    assert count_hits(torch.eye(3), torch.tensor([-100, 1, 2**62])) == 1


@pytest.mark.parametrize(
    ("kind", "dtype", "autocast"),
    [
        (OneDnnLinear, torch.bfloat16, False),
        (OneDnnLinear, torch.float32, True),
        (OneDnnLinear, torch.float32, False),
        (PaddedLinear, torch.float32, False),
    ],
)
def test_linear_layers(monkeypatch, kind, dtype, autocast):
    monkeypatch.setattr(linear, "_FEWEST_MULTIPLICATIONS", 1)
    matmul_dtype = torch.bfloat16 if autocast else dtype
    if kind is OneDnnLinear and matmul_dtype not in linear.onednn_dtypes():
        pytest.skip("oneDNN does not have this dtype on this CPU")
    rows, weight, bias, gradient = (
        noise(*shape).to(matmul_dtype).to(dtype) for shape in ((1, 19, 16), (87, 16), (87,), (1, 19, 87))
    )
    layer = kind(16, 87)
    layer.weight, layer.bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)
    with torch.autocast("cpu", torch.bfloat16, autocast):
        output = layer(rows.requires_grad_())
    assert (output.grad_fn.name() == "_LinearBackward") == (kind is OneDnnLinear)
    output /= 1  # Longformer scales its queries in place
    found = [output, *torch.autograd.grad(output, (rows, layer.weight, layer.bias), gradient)]
    x, w, b, g = (tensor.double() for tensor in (rows[0], weight, bias, gradient[0]))
    expected = [(x @ w.T + b)[None], (g @ w)[None], g.T @ x, g.sum(0)]
    torch.testing.assert_close(*([tensor.to(matmul_dtype) for tensor in side] for side in (found, expected)))


@pytest.mark.parametrize("optimized", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("preset", ["bert-tiny", "bart-tiny"])
def test_embeddings_and_norms_get_their_whole_gradients_in_half_precision(preset, dtype, optimized):
    config = ModelSource.find(preset).config(small(preset), VOCABULARY)
    stock = build_model(transformers.MODEL_FOR_MASKED_LM_MAPPING[type(config)], config, 0)
    PackedModel(stock, VOCABULARY, "sdpa", optimized=optimized).to(dtype)
    table, pad = stock.get_input_embeddings(), VOCABULARY.pad_id
    norm = next(module for module in stock.modules() if isinstance(module, torch.nn.LayerNorm))
    table(torch.tensor([[pad] + [9] * 4096])).add_(1).sum().backward()
    norm(noise(4096, len(norm.weight)).to(dtype)).sum().backward()
    assert table.weight.grad[[pad, 9, 10], 0].tolist() == [0, 4096, 0]
    assert norm.bias.grad[0] == 4096


def test_rows_of_any_size_have_few_shapes_and_little_filler():
    assert len({rows + filler_for(rows) for rows in range(1025, 4097)}) == 16
    assert max(filler_for(rows) / rows for rows in range(1, 70_000)) < 1 / 8


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_filler_changes_neither_the_loss_nor_the_gradients(monkeypatch, family):
    monkeypatch.setattr(linear, "_FEWEST_MULTIPLICATIONS", 1)
    model_with_loss, stock = make_model_with_loss(family)
    examples, seen = make_examples((61, 47, 9) * 5), set()
    for module in model_with_loss.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, inputs, output: seen.add(output.shape[1]))
    loss, expected = mean_loss(model_with_loss, examples), stock(**padded(examples, VOCABULARY.pad_id)).loss
    (loss + expected).backward()
    assert max(seen) == 640 and all(rows % 16 == 0 for rows in seen)
    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(gradients_of(model_with_loss.model.stock), gradients_of(stock), rtol=0, atol=1e-5)


def test_probabilities_as_labels_get_no_filler():
    model_with_loss, examples = make_model_with_loss("bert")[0], make_examples((61, 47, 9) * 5)
    one_hot = np.eye(VOCABULARY.size, dtype=np.float32)
    soft = [
        Example(e.input_ids, {"mlm": e.targets["mlm"]._replace(labels=one_hot[e.targets["mlm"].labels])})
        for e in examples
    ]
    torch.testing.assert_close(mean_loss(model_with_loss, soft), mean_loss(model_with_loss, examples))


def test_a_users_loss_sees_no_filler():
    model_with_loss, seen = make_model_with_loss("bert")[0], []

    class Own(type(model_with_loss.objective)):
        def summed_loss(self, term, logits, labels):
            seen.append((len(logits), len(labels)))
            return logits.sum()

    model_with_loss.objective.__class__, examples = Own, make_examples((61, 47, 9) * 5)
    mean_loss(model_with_loss, examples)
    count = sum(len(example.targets["mlm"].labels) for example in examples)
    assert filler_for(count) and seen == [(count, count)]


def test_cpu_attention_takes_heads_that_share_their_keys():
    q, (k, v), rows = noise(6, 2, 8), noise(2, 6, 1, 8, seed=1), Boundaries((3, 3), torch.tensor([0, 3, 6]))
    found = sdpa(q.bfloat16(), k.bfloat16(), v.bfloat16(), rows, Options(0.3))
    assert distance(found, sdpa(q, k.expand_as(q), v.expand_as(q), rows, Options(0.3))) < 1e-2


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_the_last_layer_feeds_forward_only_labelled_positions_and_first_tokens(family):
    model_with_loss, _ = make_model_with_loss(family)
    seen = []
    for name, module in model_with_loss.named_modules():
        if name.endswith(("intermediate.dense", "mlp.Wi")):
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    mean_loss(model_with_loss, make_examples((40, 8)))
    assert seen == [48, 12 + 2]


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_position_that_is_wanted_twice_counts_twice_and_no_more(family, recompute):
    model_with_loss, stock = make_model_with_loss(family)
    if recompute:
        enable_activation_checkpointing(model_with_loss.model.stock)
    ids, positions, labels = np.arange(5, 25), np.array([0, 7, 7]), np.array([9, 10, 11])
    loss = mean_loss(model_with_loss, [Example(ids, {"mlm": Targets(positions, labels)})])
    mean_loss(model_with_loss, make_examples())  # another forward pass must not change the rows of the first
    loss.backward()
    functional.cross_entropy(stock(torch.tensor(ids)[None]).logits[0, positions], torch.tensor(labels)).backward()
    torch.testing.assert_close(gradients_of(model_with_loss.model.stock), gradients_of(stock), rtol=0, atol=1e-5)


def test_a_last_layer_that_cannot_be_thinned_runs_whole_and_still_packed():
    _, stock = make_model_with_loss("bert")

    def spoil_picked_rows(_module, _inputs, output):
        return output * 9 if output.shape[1] == 6 else output  # the check wants two rows of each of three sequences

    stock.bert.encoder.layer[-1].intermediate.register_forward_hook(spoil_picked_rows)
    model = PackedModel(stock, VOCABULARY, "sdpa")
    assert model.is_packed and "last_layer" not in model.optimizations


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_flops_are_those_that_pytorch_counts(family):
    model_with_loss, _ = make_model_with_loss(
        family, kernel="plain", **({"local_attention": 128} if family == "modernbert" else {})
    )
    batch = PackedBatch.of(make_examples((64, 64)), ["mlm"])
    with FlopCounterMode(display=False) as counter:
        model_with_loss(batch, False)[0].sum().backward()
    expected = 128 * flops_per_token(model_with_loss.model.stock, length=64, label_fraction=0.25)
    assert counter.get_total_flops() == pytest.approx(expected, rel=0.01)  # first tokens are not counted
