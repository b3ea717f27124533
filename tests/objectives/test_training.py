"""Each objective from its data to its exported model."""

import json
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pretrain
from pretrain import UserError
from pretrain.build.data import load_data
from pretrain.objectives import OBJECTIVES
from tests.support.objectives import settings_for, small, stock_loss
from tests.support.stages import data_of, inputs_of
from tests.support.workspace import PIECES, ROOT, WORDS, StopAfter, write_jsonl

pytestmark = pytest.mark.slow

AUTO = {
    **dict.fromkeys(["mlm", "cls_mlm", "prefixlm"], transformers.AutoModelForMaskedLM),
    **dict.fromkeys(["bert", "albert", "electra"], transformers.AutoModelForPreTraining),
    **dict.fromkeys(["lm", "bilm"], transformers.AutoModelForCausalLM),
    **dict.fromkeys(["mt", "t5", "gsg", "bart"], transformers.AutoModelForSeq2SeqLM),
    **dict.fromkeys(["cls", "multilabel", "regression"], transformers.AutoModelForSequenceClassification),
    "contrastive": transformers.AutoModel,
    "distill": transformers.AutoModelForMaskedLM,
    "tagging": transformers.AutoModelForTokenClassification,
    "qa": transformers.AutoModelForQuestionAnswering,
}
UER = """albert bart bert bert_dynamic bilm cls cls_mlm cls_mlm_pairs_dynamic cls_pairs gsg lm mlm mlm_dynamic mt
prefixlm t5""".split()


def load(auto, folder):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def loss_of_export(experiment, folder):
    """The validation loss, from nothing but the exported files and stock transformers."""
    name = experiment.objective.name
    inputs = inputs_of(experiment, experiment.model.name or OBJECTIVES[name].default_model)
    validation, model = load_data(experiment, inputs).eval_examples, load(AUTO[name], folder)
    assert transformers.AutoTokenizer.from_pretrained(folder).get_vocab() == inputs.tokenizer.get_vocab()
    if name == "electra":
        model.extra = {"generator": load(transformers.AutoModelForMaskedLM, folder / "generator")}
    if name == "cls_mlm":
        head, linear = load_file(folder / "classifier.safetensors"), torch.nn.functional.linear
        dense, output = ([head[f"{layer}.weight"], head[f"{layer}.bias"]] for layer in ("dense", "output"))
        model.extra = {"classifier": lambda first: linear(linear(first, *dense).tanh(), *output)}
    return stock_loss(inputs.objective, model, [validation.build(index, 0) for index in range(len(validation))]).item()


@pytest.mark.parametrize(
    ("objective", "more"),
    [
        *((objective, {}) for objective in OBJECTIVES),
        ("electra", {"objective__disentangled": True}),
        ("mlm", {"model__overrides": small("bert-tiny") | {"tie_word_embeddings": False}, "model__deep_init": True}),
    ],
)
def test_a_stopped_run_resumes_and_its_export_has_the_reported_loss(workspace, objective, more):
    settings = settings_for(workspace, objective) | {"model__name": None, "steps": 4, "eval_every": 4} | more
    uninterrupted = workspace.train("uninterrupted", **settings)
    workspace.train(callbacks=[StopAfter(2)], **settings)
    assert workspace.train(**settings).eval_loss == uninterrupted.eval_loss
    assert workspace.series() == workspace.series("uninterrupted")
    terms = OBJECTIVES[objective].terms
    logged = {f"{term}_{kind}" for term in terms for kind in ("loss", "accuracy")} - {"distill_accuracy"}
    assert len(terms) == 1 or logged <= workspace.lines()[0].keys()
    assert loss_of_export(workspace.experiment(**settings), uninterrupted.output / "model") == pytest.approx(
        uninterrupted.eval_loss, rel=1e-5
    )
    if objective in ("electra", "cls_mlm"):
        settings |= {"model__name": uninterrupted.output / "model", "model__overrides": {}, "optimizer__lr": 0}
        assert workspace.train("continued", **settings).eval_loss == pytest.approx(uninterrupted.eval_loss, rel=1e-5)


@pytest.mark.parametrize("name", UER)
def test_uer_files_give_their_counts_and_train(workspace, shared, name):
    folder, found = shared / "samples/uer", []
    for layout in ("current", "old"):
        answer = json.loads((folder / "answers.json").read_text())["files"][f"{layout}/{name}.pt"]
        settings = settings_for(workspace, answer["processor"]) | {"data__max_length": 64, "data__holdout": 0}
        settings |= {"data__train": folder / layout / f"{name}.pt", "tokenizer__name": folder / "vocab.txt"}
        prepared = pretrain.prepare(workspace.experiment(**settings))
        counts = prepared.records + prepared.dropped, prepared.tokens, prepared.predictions
        assert counts == (answer["records"], answer["real_tokens"], answer["predictions"])
        experiment = workspace.experiment(**settings)
        inputs = inputs_of(experiment, settings["model__name"])
        examples = load_data(experiment, inputs).train_examples
        built = [examples.build(index, 0).targets for index in range(len(examples))]
        sums = {term: sum(int(t[term].labels.sum()) for t in built if term in t) for term in inputs.objective.terms}
        assert sum(sums.pop(term, 0) for term in ("nsp", "sop", "cls")) == answer.get("sum_labels", 0)
        if answer["predictions"] and name != "t5":
            assert sum(sums.values()) == answer["sum_target_ids"]
        found.append(prepared.fingerprint)
    assert found[0] == found[1]
    assert workspace.train(**settings, steps=2).finished


@pytest.mark.parametrize(
    ("objective", "name", "content", "second"),
    [
        ("cls", "a.tsv", "1\tban bat\n0\tden\n", False),
        ("cls", "a.txt", "1\tban bat\tkit\n0\tden\tkit den\n", True),
        ("cls", "a.csv", "Sentence1;Sentence2;Label\nban bat;kit;yes\nden;kit;no\n", True),
        ("prefixlm", "a.tsv", "ban bat\tkit\nden\tkit\n", True),
        ("prefixlm", "a.jsonl", '{"source": "ban bat", "target": "kit"}\n{"source": "den", "target": "kit"}', True),
    ],
)
def test_labels_and_second_texts_are_found(workspace, objective, name, content, second):
    (workspace.folder / name).write_text(content)
    experiment = workspace.experiment(objective__name=objective, data__train=workspace.folder / name, data__holdout=0)
    example = data_of(experiment).train_examples.build(0, 0)
    assert " ".join(PIECES[token] for token in example.input_ids) == "[CLS] ban bat [SEP]" + " kit [SEP]" * second
    assert objective != "cls" or example.targets["cls"].labels == [1]


@pytest.mark.parametrize("objective", ["t5", "mt"])
def test_a_loaded_models_head_and_buffers_survive_resuming_and_export(workspace, objective):
    settings = settings_for(workspace, objective) | {"steps": 4, "eval_every": 4}
    folder = workspace.train("first", **settings).output / "model"
    weights = load_file(folder / "model.safetensors")
    # As Flan-T5 has a head that its config calls tied, and trained Marians a bias.
    key, like = ("lm_head.weight", "shared.weight") if objective == "t5" else ("final_logits_bias",) * 2
    save_file(weights | {key: torch.randn_like(weights[like])}, folder / "model.safetensors", {"format": "pt"})
    settings |= {"model__name": folder, "model__overrides": {}}
    uninterrupted = workspace.train("uninterrupted", **settings)
    workspace.train(callbacks=[StopAfter(2)], **settings)
    resumed = workspace.train(**settings)
    assert resumed.eval_loss == uninterrupted.eval_loss
    assert loss_of_export(workspace.experiment(**settings), resumed.output / "model") == pytest.approx(
        uninterrupted.eval_loss, rel=1e-5
    )


def test_a_tokenizer_without_a_mask_token_is_refused(workspace):
    folder = workspace.folder / "tokenizer"
    transformers.BertTokenizer(str(workspace.vocabulary), mask_token=None).save_pretrained(folder)
    with pytest.raises(UserError, match="needs a mask token"):
        workspace.train(tokenizer__name=folder)


def test_changed_labels_are_changed_data(workspace):
    settings = settings_for(workspace, "cls")
    workspace.train(callbacks=[StopAfter(1)], **settings)
    settings["data__train"].write_text(settings["data__train"].read_text().replace('"label": "a"', '"label": "b"', 1))
    with pytest.raises(UserError, match="fingerprint of its column label_name"):
        workspace.train(**settings)


def test_translation_into_a_separate_vocabulary(workspace):
    (workspace.folder / "target.txt").write_text("\n".join([*PIECES[:6], *WORDS[:30][::-1]]))
    settings = settings_for(workspace, "mt") | {"tokenizer__target": workspace.folder / "target.txt", "eval_every": 6}
    result = workspace.train(**settings)
    again = settings | {"model__name": result.output / "model", "tokenizer__target": None, "optimizer__lr": 0}
    assert workspace.train("again", **again).eval_loss == pytest.approx(result.eval_loss, rel=1e-5)
    assert load(AUTO["mt"], result.output / "model").lm_head.out_features == 36
    assert len(transformers.AutoTokenizer.from_pretrained(result.output / "model/target_tokenizer")) == 36
    assert loss_of_export(workspace.experiment(**settings), result.output / "model") == pytest.approx(
        result.eval_loss, rel=1e-5
    )


@pytest.mark.integration
@pytest.mark.parametrize(("objective", "name"), [("lm", "distilbert/distilgpt2"), ("t5", "google-t5/t5-small")])
def test_generative_hub_models_continue_from_a_low_loss(workspace, objective, name):
    write_jsonl(
        workspace.corpus, ["The capital of France is Paris, and the capital of the United Kingdom is London."] * 8
    )
    settings = {"objective__name": objective, "model__name": name, "tokenizer__name": None, "model__overrides": {}}
    workspace.train(**settings, steps=1, optimizer__name="sgd", optimizer__lr=0, data__holdout=0)
    assert workspace.series()[0] < 5


@pytest.mark.parametrize(
    ("objective", "more", "missing"),
    [
        ("t5", {}, "sentinels"),
        ("cls", {}, "no field 'label'"),
        ("mt", {}, "no field 'target'"),
        ("mlm", {"model__name": "gpt2-tiny"}, "masked-LM head"),
        ("lm", {"model__name": "modernbert-tiny"}, "causal"),
        ("bart", {"model__name": "bert-tiny"}, "encoder-decoder"),
        ("electra", {"model__name": "bert-tiny"}, "ELECTRA"),
        ("prefixlm", {"model__name": "deberta-v2-tiny"}, "packed"),
        ("no.such.Class", {}, "cannot import"),
        ("json.JSONDecoder", {}, "not an objective"),
    ],
)
def test_an_objective_that_does_not_fit_is_refused_with_what_is_missing(workspace, objective, more, missing):
    with pytest.raises(UserError, match=missing):
        workspace.train(**{"objective__name": objective, "model__name": None, "model__overrides": {}} | more)
    assert not (workspace.folder / "run").exists()


@pytest.mark.parametrize("objective", [name for name, kind in OBJECTIVES.items() if not kind.needs.column])
def test_one_document_or_one_word_lines_train(workspace, objective):
    for number, documents in enumerate([["ban"], ["\n".join(WORDS)]]):
        corpus = write_jsonl(workspace.folder / f"{number}.jsonl", documents)
        settings = settings_for(workspace, objective) | {"data__train": corpus}
        assert workspace.train(str(number), **settings, steps=1).finished


def test_the_manuals_custom_objective_trains_and_leaves_the_import_path_unchanged(workspace, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/objectives.md").read_text(), re.DOTALL)
    (workspace.folder / "unshuffle.py").write_text(code)
    monkeypatch.chdir(workspace.folder)
    import_path = list(sys.path)
    workspace.train(objective__name="unshuffle.Unshuffle", steps=20, eval_every=10, optimizer__lr=1e-2)
    assert sys.path == import_path
    for term in ("mlm", "moved"):
        first, _, last = workspace.series(key=f"eval_{term}_loss")
        assert last < first
