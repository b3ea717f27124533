"""ONNX exports in ONNX Runtime, on real tokenized texts, against stock transformers and sentence-transformers."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import pretrain
from pretrain import UserError
from pretrain.conversion.formats import onnx
from pretrain.errors import RunFailed
from tests.support.embeddings import write_encoder, write_sentence_transformer
from tests.support.workspace import ROOT, WORDS

pytestmark = pytest.mark.slow

TEXTS = ["ban", " ".join(WORDS[:17]), "kit den sun", "bat ."]


def run_export(source, *texts):
    report = pretrain.convert(source, folder := source.with_name("onnx"), to="onnx")
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        *texts, padding=True, truncation=True, return_tensors="np"
    )
    assert not report["missing"] and not list(folder.glob("*.safetensors"))
    assert all(str(path).encode() not in (folder / "model.onnx").read_bytes() for path in (ROOT, sys.prefix))
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, dict(inputs)), strict=True))


@pytest.mark.parametrize(
    ("family", "head", "fields"),
    [
        ("modernbert", "MaskedLM", {"local_attention": 4}),
        ("bert", "SequenceClassification", {"num_hidden_layers": 1}),
        ("roberta", "QuestionAnswering", {"num_hidden_layers": 1, "max_position_embeddings": 66, "type_vocab_size": 1}),
    ],
)
def test_a_model_with_a_head_gives_its_logits(tmp_path, family, head, fields):
    auto = getattr(transformers, f"AutoModelFor{head}")
    source = write_encoder(tmp_path / "model", family, auto, **fields)
    found = run_export(source, TEXTS, TEXTS[::-1])
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "onnx")(TEXTS, TEXTS[::-1], padding=True)
    assert ("token_type_ids" in inputs) == (family == "bert")
    inputs = {name: torch.tensor(rows) for name, rows in inputs.items()}
    with torch.no_grad():
        expected = auto.from_pretrained(source)(**inputs)
    assert found.keys() == expected.keys()
    counted = inputs["attention_mask"].bool().numpy() if family != "bert" else slice(None)
    for name, logits in found.items():
        np.testing.assert_allclose(logits[counted], expected[name].numpy()[counted], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"pooling": "cls", "normalizes": False}])
def test_an_embedding_model_gives_the_embeddings_of_sentence_transformers(tmp_path, options):
    source = write_sentence_transformer(tmp_path / "model", **options)
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    expected = SentenceTransformer(str(source), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(run_export(source, TEXTS)["sentence_embedding"], expected, atol=1e-5)


def test_an_export_that_computes_something_else_is_not_kept(tmp_path, monkeypatch):
    export = onnx._export

    def export_and_change(module, example, file):
        export(module, example, file)
        module.model.get_input_embeddings().weight.mul_(1.05)

    monkeypatch.setattr(onnx, "_export", export_and_change)
    with pytest.raises(RunFailed, match="another last_hidden_state than PyTorch"):
        pretrain.convert(write_encoder(tmp_path / "model", num_hidden_layers=1), tmp_path / "onnx", to="onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_what_cannot_be_exported_is_refused(tmp_path, monkeypatch):
    decoder = write_encoder(tmp_path / "decoder", auto=transformers.AutoModelForCausalLM, is_decoder=True)
    with pytest.raises(UserError, match="exports encoders"):
        pretrain.convert(decoder, tmp_path / "onnx", to="onnx")
    with pytest.raises(UserError, match="writes float32"):
        pretrain.convert(encoder := write_encoder(tmp_path / "model"), tmp_path / "onnx", to="onnx", dtype="float16")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r"(?s)needs onnxruntime.*extra `onnx`"):
        pretrain.convert(encoder, tmp_path / "onnx", to="onnx")
