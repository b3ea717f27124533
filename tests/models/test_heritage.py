"""What an export takes over from the starting model, the length that it advertises, and its card."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, constants, hf_hub_download
from safetensors.torch import load_file

from pretrain.main import main
from tests.support.labelled import write_labelled
from tests.support.objectives import settings_for
from tests.support.workspace import PIECES, SHAPE, StopAfter

pytestmark = pytest.mark.slow

HUB_ID = "owner/encoder"
LOADED = {"model__overrides": {}, "tokenizer__name": None, "steps": 2, "objective__name": "mlm"}
KINDS = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
MODULES = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in KINDS.items()]
CARRIED = {
    "modules.json": json.dumps(MODULES),
    "sentence_bert_config.json": '{"max_seq_length": 30}',
    "1_Pooling/config.json": '{"word_embedding_dimension": 16, "pooling_mode_cls_token": true}',
    "2_Dense/config.json": '{"in_features": 16}',
    "2_Dense/model.safetensors": "weights",
    "LICENSE": "terms",
}
STALE = {"README.md": "---\nbase_model: secret/path\n---\nOld", "tf_model.h5": "old", "onnx/model.onnx": "old"}
POOLER = ["bert.pooler.dense.weight", "bert.pooler.dense.bias"]
SENTENCE_HEAD = ["cls.seq_relationship.weight", "cls.seq_relationship.bias"]


def write_source(workspace, folder, model_class=transformers.BertForPreTraining):
    model = model_class(model_class.config_class(vocab_size=len(PIECES), **SHAPE))
    model.save_pretrained(folder)
    transformers.BertTokenizer(str(workspace.vocabulary), model_max_length=40).save_pretrained(folder)
    for name, text in (CARRIED | STALE).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return model.state_dict()


def converted(source, name="converted"):
    out = next(folder for folder in source.parents if (folder / "vocab.txt").exists()) / name
    assert main(["convert", str(source), str(out), "--overwrite"]) == 0
    return out


def advertised(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).model_max_length


def assert_inherited(folder, source, names):
    assert {name: (folder / name).read_text() for name in CARRIED} == CARRIED
    assert not (folder / "tf_model.h5").exists() and not (folder / "onnx").exists()
    weights = load_file(folder / "model.safetensors")
    assert all(torch.equal(weights[name], source[name]) for name in names)
    assert not transformers.AutoModel.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]
    assert advertised(folder) == 40


def test_all_is_carried_from_the_hub_through_resuming_stages_converting_and_finetuning(workspace, monkeypatch):
    hub = workspace.folder / "hub"
    repository, commit = hub / "models--owner--encoder", "a" * 40
    source = write_source(workspace, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    workspace.train(callbacks=[StopAfter(1)], model__name=HUB_ID, **LOADED)
    shutil.rmtree(hub)
    run = workspace.train(model__name=HUB_ID, **LOADED).output
    second = workspace.train("second", model__name=None, start__checkpoint=run, **LOADED).output
    third = workspace.train("third", model__name=second / "model", **LOADED).output
    exports = [run / "model", second / "model", third / "model", converted(run / "checkpoints" / "step-2")]
    for folder in [*exports, converted(third, "again")]:
        assert_inherited(folder, source, POOLER + SENTENCE_HEAD)
        assert transformers.AutoConfig.from_pretrained(folder).architectures == ["BertForMaskedLM"]
        assert ModelCard.load(folder / "README.md").data.base_model == HUB_ID

    write_labelled(labelled := workspace.folder / "labelled.jsonl", "cls")
    flags = [f"--data.train={labelled}", "--optimizer.lr=0", "--steps=1", "--seeds=1", "--data.max_length=24"]
    flags += [f"--output={workspace.folder / 'tuned'}", f"--data.cache={workspace.folder / 'cache'}"]
    assert main(["finetune", str(run / "checkpoints" / "step-2"), *flags]) == 0
    assert_inherited(workspace.folder / "tuned" / "model", source, POOLER)
    assert ModelCard.load(workspace.folder / "tuned" / "model" / "README.md").data.base_model == HUB_ID


def test_a_bare_encoder_gives_its_pooler_and_no_path(workspace):
    weights = write_source(workspace, workspace.folder / "source", transformers.BertModel)
    folder = workspace.train(model__name=workspace.folder / "source", **LOADED).output / "model"
    assert_inherited(folder, {f"bert.{name}": tensor for name, tensor in weights.items()}, POOLER)
    assert "/" not in (folder / "README.md").read_text()


def test_a_converted_source_gives_its_pooler(workspace):
    weights = write_source(workspace, workspace.folder / "source")
    torch.save(weights, file := workspace.folder / "source" / "weights.pt")
    workspace.train(model__name=file, **LOADED)
    assert all(torch.equal(workspace.weights()[name], weights[name]) for name in POOLER)


def test_a_compressed_model_carries_nothing_of_the_old_width(workspace):
    write_source(workspace, workspace.folder / "source")
    narrow = {"steps": 8, "compress__width": 8, "compress__every": 1 / 32, "compress__penalty": 1 / 12}
    run = workspace.train(model__name=workspace.folder / "source", **LOADED | narrow).output
    for folder in (run / "model", converted(run / "checkpoints" / "step-8")):
        pooling = json.loads((folder / "1_Pooling" / "config.json").read_text())
        assert pooling == {"word_embedding_dimension": 8, "pooling_mode_cls_token": True}
        assert json.loads((folder / "modules.json").read_text()) == [*MODULES[:2], MODULES[3]]
        assert not (folder / "2_Dense").exists() and POOLER[0] not in load_file(folder / "model.safetensors")


def test_the_tokenizer_advertises_the_longest_length_of_any_stage(workspace):
    workspace.train("first", callbacks=[StopAfter(1)], steps=2, objective__name="bert")
    first = workspace.train("first", steps=2, objective__name="bert").output
    assert advertised(first / "model") == advertised(converted(first / "checkpoints" / "step-2")) == 24
    longer = workspace.train("longer", start__checkpoint=first, data__max_length=48, steps=1).output
    assert advertised(longer / "model") == advertised(converted(longer / "checkpoints" / "step-1")) == 48
    assert torch.equal(workspace.weights("longer")[POOLER[0]], workspace.weights("first")[POOLER[0]])
    grown = {"model__overrides": {"max_position_embeddings": 600}, "data__max_length": 16, "steps": 1}
    assert advertised(workspace.train(model__name=longer / "model", **grown).output / "model") == 48


@pytest.mark.parametrize(
    ("objective", "tasks"),
    [
        ("bert", {"": "fill-mask"}),
        ("electra", {"": "feature-extraction", "generator": "fill-mask"}),
        ("cls", {"": "text-classification"}),
        ("tagging", {"": "token-classification"}),
        ("qa", {"": "question-answering"}),
        ("lm", {"": "text-generation"}),
        ("t5", {"": "text2text-generation"}),
    ],
)
def test_an_export_has_a_card_whose_example_runs(workspace, monkeypatch, capsys, objective, tasks):
    run = workspace.train(**settings_for(workspace, objective), steps=1, eval_every=1).output
    out, scores = converted(run / "checkpoints" / "step-1"), workspace.lines(having="eval_loss")[-1]
    for part, task in tasks.items():
        card = ModelCard.load(run / "model" / part / "README.md")
        assert card.content == ModelCard.load(out / part / "README.md").content
        assert (card.data.pipeline_tag, card.data.base_model) == (task, None) and "/" not in card.content
        monkeypatch.chdir(run / "model" / part)
        capsys.readouterr()
        exec(re.search(r"(?s)```python\n(.*?)```", card.text)[1], {})
        assert capsys.readouterr().out
    text = (run / "model" / "README.md").read_text()
    assert f"| Validation loss | {scores['eval_loss']:.4f} |" in text
    if objective == "cls":
        assert '["a", "b", "c"]' in text and f"| f1 | {scores['eval_f1']:.4f} |" in text


@pytest.mark.integration
def test_a_sentence_transformer_of_the_hub_keeps_its_modules_and_its_pooler(workspace):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    folder = workspace.train(model__name=name, **LOADED | {"steps": 1}).output / "model"
    for file in ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"):
        assert (folder / file).read_bytes() == Path(hf_hub_download(name, file)).read_bytes()
    before, after = (transformers.AutoModel.from_pretrained(source).pooler.dense.weight for source in (name, folder))
    assert torch.equal(before, after) and ModelCard.load(folder / "README.md").data.base_model == name
