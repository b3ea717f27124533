import pytest
import torch
import transformers

from pretrain.models.batch import Example, PackedBatch
from pretrain.models.building import ModelSource, enable_activation_checkpointing
from tests.support.reference import padded
from tests.support.scorers import FAMILIES, VOCABULARY, make_examples, make_model_with_loss, mean_loss
from tests.support.workspace import NO_DROPOUT


@pytest.mark.parametrize("kernel", ["sdpa", "plain"])
@pytest.mark.parametrize(
    ("family", "objective"), [*((family, "mlm") for family in FAMILIES), ("bert", "bert"), ("megatron-bert", "bert")]
)
def test_loss_and_gradients_equal_the_stock_model_on_padded_rows(family, objective, kernel):
    model_with_loss, stock = make_model_with_loss(family, objective, kernel)
    examples = make_examples(pairs=objective == "bert")
    ours, theirs = mean_loss(model_with_loss, examples), stock(**padded(examples, VOCABULARY.pad_id)).loss
    (ours + theirs).backward()
    assert model_with_loss.model.is_packed == (family in ("bert", "roberta", "modernbert"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    gradients = [
        {name: p.grad for name, p in model.named_parameters()} for model in (model_with_loss.model.stock, stock)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_changing_one_sequence_changes_no_other(family):
    model = make_model_with_loss(family)[0].model
    first, second = make_examples((12, 7))
    changed = Example(first.input_ids[::-1].copy())
    before, after = (model(PackedBatch.of([e, second], ()), torch.arange(19)).logits[0] for e in (first, changed))
    assert torch.equal(before[12:], after[12:])
    assert not torch.allclose(before[:12], after[:12])


def test_no_layer_sees_padding_and_the_head_sees_labelled_positions_only():
    model_with_loss, _ = make_model_with_loss("bert")
    stock, shapes = model_with_loss.model.stock, []
    for module in (stock.bert.encoder.layer[0].intermediate, stock.get_output_embeddings()):
        module.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    mean_loss(model_with_loss, make_examples((40, 8)))
    assert shapes == [(1, 48), (1, 12)]


@pytest.mark.parametrize("objective", ["mlm", "bert"])
def test_a_filler_gives_zero_loss_and_a_zero_gradient_to_every_parameter(objective):
    model_with_loss, _ = make_model_with_loss("bert", objective)
    losses, _ = model_with_loss(
        PackedBatch.of([model_with_loss.objective.filler()], model_with_loss.objective.terms), True
    )
    losses.sum().backward()
    assert not losses.any()
    assert not any(parameter.grad.any() for parameter in model_with_loss.parameters())


@pytest.mark.parametrize("field", NO_DROPOUT)
def test_dropout_acts_in_training_only(field):
    model_with_loss, _ = make_model_with_loss("bert", **{field: 0.3})
    assert mean_loss(model_with_loss, make_examples()) != mean_loss(model_with_loss, make_examples())
    model_with_loss.eval()
    assert mean_loss(model_with_loss, make_examples()) == mean_loss(model_with_loss, make_examples())


def test_activation_checkpointing_repeats_the_same_dropout():
    gradients = []
    for recompute in (False, True):
        model_with_loss, _ = make_model_with_loss("bert", **dict.fromkeys(NO_DROPOUT, 0.3))
        if recompute:
            enable_activation_checkpointing(model_with_loss.model.stock)
        torch.manual_seed(1)
        mean_loss(model_with_loss, make_examples()).backward()
        gradients.append([parameter.grad for parameter in model_with_loss.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("preset", "millions"),
    # As published for Google's vocabulary without the pooler, and for ModernBERT's.
    [
        ("bert-tiny", 4.4),
        ("bert-mini", 11.2),
        ("bert-small", 28.8),
        ("bert-medium", 41.4),
        ("bert-6l", 67.0),
        ("bert-base", 109.5),
        ("bert-large", 335.2),
        ("modernbert-base", 149.7),
        ("modernbert-large", 395.9),
        ("distilbert-base", 67.0),
        ("albert-base", 11.2),
    ],
)
def test_presets_have_the_published_sizes(preset, millions):
    config = ModelSource.find(preset).config({}, None)
    with torch.device("meta"):
        model = transformers.AutoModelForMaskedLM.from_config(config)
    assert round(model.num_parameters() / 1e6, 1) == millions
    assert config.max_position_embeddings >= 512
