"""Packing and the optimized modules are checked against the untouched model, can be turned off, and can be undone."""

import copy

import pytest
import torch
import transformers

from pretrain import UserError
from pretrain.models import packed
from pretrain.models.building import ModelSource, build_model, enable_activation_checkpointing
from pretrain.models.cpu_gradients import _Lookup
from pretrain.models.optimized import (
    OPTIMIZATIONS,
    activation,
    attention,
    dropout,
    last_layer,
    linear,
    norm,
    rotary,
)
from pretrain.models.optimized.compiling import compile_layers
from pretrain.models.packed import PackedModel
from pretrain.models.presets import PRESETS
from pretrain.objectives.cross_entropy import _CpuCrossEntropy
from tests.support.objectives import small
from tests.support.reference import padded
from tests.support.scorers import VOCABULARY, make_examples, make_model_with_loss, mean_loss
from tests.support.workspace import ROOT, SHAPE, engine_json

DROPOUT = {"mlp_dropout": 0.1, "attention_dropout": 0.1}
AUTOGRAD_FUNCTIONS = {
    "dropout": dropout._Drop,
    "norm": norm._Norm,
    "activation": activation._Gelu,
    "linear": linear._Linear,
    "attention": attention.CpuAttention,
}
ON_A_CPU = [name for name, row in OPTIMIZATIONS.items() if row.device != "cuda"]


def structure(model):
    """Every module's class and attributes, with the contents of its dicts of hooks, parameters and children."""

    def describe(value):
        return {key: id(entry) for key, entry in value.items()} if isinstance(value, dict) else id(value)

    modules = {name: (type(m), {k: describe(v) for k, v in vars(m).items()}) for name, m in model.named_modules()}
    return modules, model.config._attn_implementation


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("pretrain")]


def scaled(function):
    def wrong(*arguments):
        result = function(*arguments)
        return result * 1.1 if torch.is_tensor(result) else tuple(r if r is None else r * 1.1 for r in result)

    return wrong


def raising(*_):
    raise RuntimeError("no such operator")


@pytest.mark.parametrize(
    ("name", "owner", "method", "fault"),
    [
        *((name, AUTOGRAD_FUNCTIONS[name], "forward", scaled) for name in AUTOGRAD_FUNCTIONS),
        *((name, AUTOGRAD_FUNCTIONS[name], "backward", scaled) for name in AUTOGRAD_FUNCTIONS),
        ("linear", linear._Linear, "forward", lambda _: raising),
        ("last_layer", last_layer._Hooks, "scatter", scaled),
    ],
)
def test_a_broken_module_is_turned_off_with_a_warning(monkeypatch, caplog, name, owner, method, fault):
    monkeypatch.setattr(owner, method, fault(getattr(owner, method)))
    model_with_loss, stock = make_model_with_loss("modernbert", decoder_bias=True, **DROPOUT)
    off = [name, "norm"] if name == "dropout" else [name]  # which is checked with its masks
    assert model_with_loss.model.is_packed
    assert model_with_loss.model.optimizations == [other for other in ON_A_CPU if other not in off]
    assert [message.split("'")[1] for message in warnings_in(caplog)] == off
    expected = stock.eval()(**padded(make_examples(), VOCABULARY.pad_id)).loss
    torch.testing.assert_close(mean_loss(model_with_loss.eval(), make_examples()), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "fault"), [("forward", scaled), ("backward", scaled), ("forward", lambda _: raising)]
)
def test_a_broken_cross_entropy_is_turned_off_too(workspace, monkeypatch, capsys, method, fault):
    workspace.train("expected", steps=2)
    assert "cross-entropy" not in capsys.readouterr().out
    monkeypatch.setattr(_CpuCrossEntropy, method, fault(getattr(_CpuCrossEntropy, method)))
    workspace.train(steps=2)
    assert "cross-entropy is turned off" in capsys.readouterr().out
    for key in ("loss", "grad_norm"):
        assert workspace.series(key=key) == pytest.approx(workspace.series("expected", key), rel=1e-5)


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_broken_rotation_for_gpus_is_turned_off_too(monkeypatch, caplog, method):
    stock = make_model_with_loss("modernbert")[1]
    assert "rotary" in PackedModel(copy.deepcopy(stock), VOCABULARY, "flash", torch.device("cuda")).optimizations
    monkeypatch.setattr(rotary._Rotate, method, scaled(getattr(rotary._Rotate, method)))
    assert "rotary" not in PackedModel(stock, VOCABULARY, "flash", torch.device("cuda")).optimizations
    assert [message.split("'")[1] for message in warnings_in(caplog)] == ["rotary"]


def test_a_broken_vocabulary_padding_for_gpus_is_turned_off_too(monkeypatch, caplog):
    config = ModelSource.find("bert-tiny").config(SHAPE | {"vocab_size": 101}, None)
    for is_broken in (False, True):
        if is_broken:
            monkeypatch.setattr(linear.PaddedLinear, "forward", scaled(linear.PaddedLinear.forward))
        stock = build_model(transformers.BertForMaskedLM, config, 0)
        PackedModel(stock, VOCABULARY, "flash", torch.device("cuda"))  # the check comes before the move to the device
        assert type(stock.get_output_embeddings()) is (torch.nn.Linear if is_broken else linear.PaddedLinear)
        assert len(warnings_in(caplog)) == is_broken


def test_a_family_that_should_pack_but_does_not_runs_padded_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(packed, "first_position", lambda _: 1)
    model = make_model_with_loss("bert")[0].model
    assert not model.is_packed and model.stock.config._attn_implementation == "sdpa"
    assert "bert model runs padded" in warnings_in(caplog)[0]


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.endswith("tiny")])
def test_no_preset_gets_a_warning_with_any_head(caplog, preset):
    config = ModelSource.find(preset).config(small(preset), VOCABULARY)
    heads = ["SEQ_TO_SEQ_CAUSAL_LM"] if config.is_encoder_decoder else ["MASKED_LM", "PRETRAINING"]
    heads += [] if config.is_encoder_decoder else ["SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION"]
    for head in ["CAUSAL_LM"] if config.model_type == "gpt2" else heads:
        if model_class := getattr(transformers, f"MODEL_FOR_{head}_MAPPING").get(type(config), None):
            PackedModel(build_model(model_class, config, 0), VOCABULARY, "sdpa")
            assert not warnings_in(caplog), head


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2"])
def test_restore_gives_back_the_stock_model_with_its_trained_weights(family):
    stock = make_model_with_loss(family)[1].eval()
    before, untouched = structure(stock), copy.deepcopy(stock)
    model = PackedModel(stock, VOCABULARY, "sdpa")
    enable_activation_checkpointing(stock)
    compile_layers(model)
    for parameter in (*stock.parameters(), *untouched.parameters()):
        parameter.data *= 1.5
    assert structure(stock) != before
    model.restore()
    assert structure(stock) == before
    inputs = padded(make_examples(), VOCABULARY.pad_id)
    assert torch.equal(stock(**inputs).logits, untouched(**inputs).logits)


def test_a_refused_model_is_left_as_it_was():
    stock = transformers.FNetForMaskedLM(transformers.FNetConfig(vocab_size=VOCABULARY.size, **SHAPE))
    before = structure(stock)
    with pytest.raises(UserError, match="other results in a batch than alone"):
        PackedModel(stock, VOCABULARY, "sdpa")
    assert structure(stock) == before


@pytest.mark.parametrize(("preset", "objective"), [("modernbert-tiny", "mlm"), ("electra-tiny", "electra")])
def test_with_the_switch_off_a_run_calls_no_optimized_code(workspace, monkeypatch, preset, objective):
    calls, apply = [], torch.autograd.Function.apply.__func__

    def record(function, *arguments):
        calls.extend([function] * (function.__module__.startswith("pretrain") and function is not _Lookup))
        return apply(function, *arguments)

    monkeypatch.setattr(torch.autograd.Function, "apply", classmethod(record))
    monkeypatch.setattr(last_layer.WantedRows, "of", lambda *_: calls.append("last_layer"))
    monkeypatch.setattr("pretrain.engine.updates.refresh_model", lambda *_: calls.append("DeepSpeed"))
    overrides = {key: value for key, value in small(preset).items() if "drop" not in key}
    overrides |= DROPOUT if "modern" in preset else {}
    settings = {"model__name": preset, "model__overrides": overrides, "objective__name": objective, "steps": 1}
    assert workspace.train(**settings, model__optimized=False, deepspeed=engine_json(1, "bf16")).finished
    assert not calls
    workspace.train("optimized", **settings, deepspeed=engine_json(1, "bf16"))
    assert {dropout._Drop, attention.CpuAttention, "last_layer", "DeepSpeed"} < set(calls)


def test_the_switch_changes_no_loss(workspace):
    workspace.train("stock", model__optimized=False)
    workspace.train()
    assert workspace.series() == pytest.approx(workspace.series("stock"), abs=1e-5)


def test_the_manual_lists_every_optimization():
    page = (ROOT / "docs/models.md").read_text()
    assert all(f"| `{name}` |" in page for name in OPTIMIZATIONS)
