"""Contrastive training against sentence-transformers, on any layout, and what its exports hold."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from torch.nn import functional

import pretrain
from pretrain import UserError
from pretrain.config.experiment import ObjectiveConfig
from pretrain.config.parsing import dump_experiment, experiment_from_text
from pretrain.data.stream.mixing import Mixture
from pretrain.data.stream.order import Stream
from pretrain.objectives.builtin import contrastive
from tests.support.embeddings import (
    LOADED,
    PLAIN_STEPS,
    PROMPTS,
    make_pairs,
    write_encoder,
    write_records,
    write_sentence_transformer,
)
from tests.support.processes import train_on_two_ranks
from tests.support.scorers import VOCABULARY
from tests.support.stages import data_of
from tests.support.workspace import SHAPE, WORDS, StopAfter, engine_json

pytestmark = pytest.mark.slow

PREFIXES = {"objective__query_prefix": PROMPTS["query"], "objective__document_prefix": PROMPTS["document"]}


def on_pairs(workspace, records=None, name="pairs.jsonl", **more):
    file = write_records(workspace.folder / name, records or make_pairs())
    return {"objective__name": "contrastive", "data__train": file, "data__holdout": 0} | more


def load(folder):
    return SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize(
    ("family", "negatives", "more"),
    [
        ("bert", 0, {}),
        ("bert", 2, PREFIXES | {"objective__pooling": "cls", "batch__micro_tokens": 100, "objective__scale": 50}),
        ("modernbert", 1, {"objective__matryoshka_dims": [4, 8], "batch__micro_tokens": 100}),
        ("mpnet", 1, {"batch__micro_tokens": 200}),
    ],
)
def test_the_loss_and_the_gradients_are_those_of_sentence_transformers(workspace, monkeypatch, family, negatives, more):
    monkeypatch.setattr(contrastive, "_SCORES_AT_A_TIME", 100)
    records, start = make_pairs(12, negatives), write_encoder(workspace.folder / "start", family)
    step = PLAIN_STEPS | {"steps": 1, "batch__sequences": 12, "optimizer__lr": 1, "deepspeed": {"gradient_clipping": 0}}
    run = workspace.train(**on_pairs(workspace, records, model__name=start, **LOADED | step | more)).output

    pooling = modules.Pooling(SHAPE["hidden_size"], more.get("objective__pooling", "mean"))
    model = SentenceTransformer(modules=[modules.Transformer(str(start)), pooling], device="cpu")
    loss = losses.MultipleNegativesRankingLoss(model, more.get("objective__scale", 20))
    if sizes := more.get("objective__matryoshka_dims"):
        loss = losses.MatryoshkaLoss(model, loss, [SHAPE["hidden_size"], *sizes])
    query, document = (more.get(key, "") for key in PREFIXES)
    columns = [[query + one["query"] for one in records], [document + one["positive"] for one in records]]
    columns += [[document + one["negatives"][number] for one in records] for number in range(negatives)]
    theirs = loss([model.preprocess(column) for column in columns], None)
    theirs.backward()
    assert workspace.series() == [pytest.approx(theirs.item(), rel=1e-5)]
    after, parameters = load_file(run / "model/model.safetensors"), dict(model[0].auto_model.named_parameters())
    expected = {name: p.detach() - (0 if p.grad is None else p.grad) for name, p in parameters.items()}
    torch.testing.assert_close(after, expected, rtol=1e-4, atol=2e-5)


def test_cached_gradients_are_exact_under_dropout(workspace, monkeypatch):
    """Both passes of a micro-batch must give the same embeddings, and different micro-batches get other masks."""
    seen, seeds, real = {}, set(), contrastive.pooled_states

    def pooled(model, batch, pooling):
        seeds.add(torch.initial_seed())
        states = real(model, batch, pooling)
        seen.setdefault(tuple(batch.input_ids.tolist()), []).append(states.detach())
        return states

    monkeypatch.setattr(contrastive, "pooled_states", pooled)
    workspace.train(**on_pairs(workspace, model__overrides=SHAPE, steps=1, batch__micro_tokens=48))
    once, *twice = sorted(seen.values(), key=len)
    assert len(once) == 1 and len(twice) > 1 and all(torch.equal(*passes) for passes in twice)
    assert len(seeds) == len(seen)
    with_dropout, _ = dict(seen), seen.clear()
    workspace.train("without", **on_pairs(workspace, steps=1, batch__micro_tokens=48))
    assert not any(torch.allclose(seen[ids][0], with_dropout[ids][0], atol=1e-3) for ids in seen)


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_are_masked_as_by_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    examples = [rng.integers(9, size=rng.integers(2, 5)).tolist() for _ in range(14)]
    labels = torch.tensor([row for example in examples for row in enumerate(example)])
    outputs = torch.from_numpy(rng.normal(size=(len(labels), 6)))
    vectors, is_document = functional.normalize(outputs), labels[:, 0] > 0
    matches, expected, correct = {(example[0], text) for example in examples for text in example[:2]}, 0, 0
    for row in torch.where(~is_document)[0].tolist():
        is_match = torch.tensor([(int(labels[row, 1]), int(text)) in matches for text in labels[:, 1]])
        scores = 20 * vectors[torch.tensor([row + 1, *torch.where(is_document & ~is_match)[0]])] @ vectors[row]
        expected, correct = expected - scores.log_softmax(0)[0], correct + (scores.argmax() == 0)
    objective = contrastive.Contrastive(ObjectiveConfig(name="contrastive"), VOCABULARY, 16)
    objective.configure(transformers.BertConfig(hidden_size=6))
    shares = slice(0, 0), slice(0, 20), slice(20, len(labels))
    parts = [part for own in shares for part in objective.step_losses("contrastive", outputs, labels, own)]
    assert [sum(column).item() for column in zip(*parts, strict=True)] == pytest.approx([float(expected), int(correct)])


def test_queries_that_share_their_positive_compete_only_with_the_other_classes(workspace):
    records = [{"query": one["query"], "positive": WORDS[n % 3]} for n, one in enumerate(make_pairs(12))]
    settings = on_pairs(workspace, records, steps=1, batch__sequences=12, objective__scale=1e-6)
    workspace.train(**settings)
    workspace.train("unmasked", **settings, objective__mask_duplicates=False)
    assert workspace.series() + workspace.series("unmasked") == pytest.approx([math.log(9), math.log(12)])


@pytest.mark.parametrize("prefixes", [{}, PREFIXES, {"objective__query_prefix": "sun sat "}])
def test_a_query_is_no_negative_for_itself_whatever_the_prefixes(workspace, prefixes):
    first, second, third = (" ".join(WORDS[start : start + 30]) for start in range(3))
    records = [{"query": first, "positive": second}, {"query": second, "positive": third}]
    workspace.train(**on_pairs(workspace, records, steps=1, batch__sequences=2, objective__scale=1e-6), **prefixes)
    assert workspace.series() == [pytest.approx(math.log(2) / 2, rel=1e-4)]


def test_the_length_fits_the_longest_text_and_a_shorter_one_gives_a_warning(workspace, caplog, capsys):
    records = make_pairs(8, negatives=12)
    for record in records[:2]:
        record["negatives"][-1] = " ".join(WORDS[:1] * 150)
    settings = on_pairs(workspace, records, objective__max_negatives=12)
    settings["model__overrides"] = SHAPE | {"max_position_embeddings": 512}
    assert load(workspace.train(**settings, data__max_length=None, steps=1).output / "model").max_seq_length == 152
    assert "is cut" not in caplog.text + capsys.readouterr().err
    data_of(workspace.experiment(**settings))
    assert "About 25% of the pairs" in caplog.text + capsys.readouterr().err


def test_filters_judge_the_positive(workspace):
    records = [{"title": "ban", "text": " ".join(WORDS[:count])} for count in range(1, 7)]
    settings = on_pairs(workspace, records, **PREFIXES, data__filters=[{"name": "length", "min_words": 3}])
    assert len(data_of(workspace.experiment(**settings)).train_examples) == 4


LAYOUTS = {
    "zero0": {"deepspeed": engine_json(0)},
    "zero2": {"deepspeed": engine_json(2), "batch__micro_tokens": 64},
    "zero3": {"deepspeed": engine_json(3, gradient_accumulation_steps=3), "model__activation_checkpointing": True},
}


@pytest.mark.integration
def test_two_ranks_give_the_curve_of_one(workspace):
    records = make_pairs(20, negatives=3) + make_pairs(20, seed=1) + make_pairs(4, seed=1)
    settings = on_pairs(workspace, records, **PLAIN_STEPS, optimizer__lr=0.01, batch__sequences=5, steps=4)
    settings |= {"objective__max_negatives": 2, "objective__matryoshka_dims": [8], "eval_every": 4}
    settings |= {"data__eval": write_records(workspace.folder / "validation.jsonl", make_pairs(9, 1, seed=2))}
    jobs = [{"flags": workspace.flags(name, **settings | layout)} for name, layout in LAYOUTS.items()]
    train_on_two_ranks(workspace.folder, jobs)
    workspace.train(**settings)
    for name in LAYOUTS:
        for key in ("loss", "accuracy", "grad_norm", "eval_loss", "eval_accuracy", "tokens"):
            assert workspace.series(name, key) == pytest.approx(workspace.series(key=key), rel=1e-4)
        torch.testing.assert_close(workspace.weights(name), workspace.weights(), rtol=0, atol=1e-5)


def test_the_export_gives_the_validation_loss_in_sentence_transformers_and_has_learnt(workspace):
    validation = make_pairs(16, seed=1)
    settings = on_pairs(workspace, make_pairs(400), **PREFIXES, steps=40, eval_every=40, batch__sequences=32)
    settings |= {"data__eval": write_records(workspace.folder / "validation.jsonl", validation), "data__max_length": 12}
    result = workspace.train(**settings, optimizer__lr=0.01)
    model = load(result.output / "model")
    queries = model.encode_query([one["query"] for one in validation], convert_to_tensor=True)
    documents = model.encode_document([one["positive"] for one in validation], convert_to_tensor=True)
    loss = functional.cross_entropy(20 * queries @ documents.T, torch.arange(16))
    first, last = workspace.series(key="eval_loss")
    assert loss.item() == pytest.approx(last, rel=1e-4) and last < 0.7 * first
    assert (model.max_seq_length, model.prompts) == (12, PROMPTS)
    assert pretrain.evaluate(result.output)["loss"] == pytest.approx(last, rel=1e-5)
    assert not any(
        transformers.AutoModel.from_pretrained(result.output / "model", output_loading_info=True)[1].values()
    )


def test_a_sentence_transformer_keeps_its_pooling_normalization_prompts_and_length(workspace):
    prompts = PROMPTS | {"topic": "sun "}
    start = write_sentence_transformer(
        workspace.folder / "start", "cls", normalizes=False, prompts=prompts, default_prompt_name="topic"
    )
    settings = on_pairs(workspace, model__name=start, **LOADED, data__max_length=None, optimizer__lr=0, steps=2)
    workspace.train(callbacks=[StopAfter(1)], **settings)
    run = workspace.train(**settings).output
    pretrain.convert(run / "checkpoints/step-1", converted := workspace.folder / "converted")
    texts = ["ban bat", " ".join(WORDS)]
    for model in map(load, (run / "model", converted)):
        assert (model.prompts, model.default_prompt_name, model.max_seq_length) == (prompts, "topic", 20)
        for method in ("encode", "encode_query", "encode_document"):
            np.testing.assert_allclose(getattr(model, method)(texts), getattr(load(start), method)(texts), atol=1e-6)
    workspace.train("named", **settings | PREFIXES, objective__pooling="cls")
    workspace.train("bare", **settings, objective__query_prefix="", objective__document_prefix="")
    assert workspace.series("named") == workspace.series() != workspace.series("bare")
    with pytest.raises(UserError, match=r"objective.pooling was cls and is now mean"):
        workspace.train(**settings, objective__pooling="mean")


def test_a_model_that_would_embed_differently_here_is_refused(workspace):
    for name, options, message in (
        ("dense", {"more": [modules.Dense(16, 4)]}, "has the modules .*Dense"),
        ("max", {"pooling": "max"}, "pools by max"),
        ("short", {"truncate_dim": 8}, "sets truncate_dim"),
        ("distance", {"similarity_fn_name": "euclidean"}, "compares embeddings by euclidean"),
    ):
        start = write_sentence_transformer(workspace.folder / name, **options)
        with pytest.raises(UserError, match=message):
            workspace.train(**on_pairs(workspace, model__name=start, **LOADED))


def test_a_new_run_from_an_embedding_model_must_name_its_objective(workspace):
    settings = LOADED | {"model__name": write_sentence_transformer(workspace.folder / "start"), "steps": 2}
    handed_on = experiment_from_text(dump_experiment(workspace.experiment(**settings)))  # as to the ranks of `launch`
    for experiment in (workspace.experiment(**settings), handed_on):
        with pytest.raises(UserError, match=r"(?s)is an embedding model.*contrastive.*mlm"):
            pretrain.train(experiment)
    assert not (workspace.folder / "run").exists()
    workspace.train(callbacks=[StopAfter(1)], **settings, objective__name="mlm")
    assert workspace.train(**settings).finished  # as a run of an earlier release must


def test_it_follows_masked_lm_as_a_phase_or_from_its_checkpoint(workspace):
    pairs = on_pairs(workspace)
    own = {"objective": {"name": "contrastive", "pooling": "cls"}, "data": {"train": str(pairs["data__train"])}}
    frozen = {"name": "pairs", "steps": 2, "optimizer": {"lr": 0}} | own
    settings = {"steps": None, "phases": [{"name": "masked", "steps": 3}, frozen]}
    run = workspace.train(**settings).output
    second = workspace.train("second", **pairs, start__checkpoint=run / "checkpoints/step-3", optimizer__lr=0).output
    back = workspace.train("back", start__checkpoint=run, objective__name="mlm", optimizer__lr=0).output
    pretrain.convert(run / "checkpoints/step-3", masked := workspace.folder / "masked")
    encoders = [
        transformers.AutoModel.from_pretrained(folder, add_pooling_layer=False).state_dict()
        for folder in (masked, run / "model", second / "model", back / "model")
    ]
    for encoder in encoders[1:]:
        torch.testing.assert_close(encoder, encoders[0], rtol=0, atol=0)
    assert load(run / "model")[1].pooling_mode == "cls"

    frozen["optimizer"] = {}
    settings["phases"].append({"name": "again", "steps": 2})
    workspace.train("straight", **settings)
    for step in (3, 4, 5, 9):
        workspace.train("stopped", [StopAfter(step)], **settings)
    assert workspace.series("stopped") == workspace.series("straight")


def test_spans_come_from_one_document_and_change_with_the_epoch(workspace):
    settings = {"objective__name": "contrastive", "objective__pairs": "spans", "objective__query_prefix": "sun "}
    examples = data_of(workspace.experiment(**settings, data__holdout=0)).train_examples
    tokenizer = transformers.BertTokenizer(str(workspace.vocabulary))
    documents, drawn = [" ".join(text.split()) for text in workspace.documents], set()
    for index, epoch in np.ndindex(len(examples), 2):
        example = examples.build(index, epoch)
        sides = np.split(example.input_ids, example.sequence_lengths[:1])
        query, positive = (tokenizer.convert_ids_to_tokens(ids) for ids in sides)
        assert query[:2] == ["[CLS]", "sun"] and max(example.sequence_lengths) <= 24 and query[3:] and positive[2:]
        assert any(" ".join(query[2:-1]) in text and " ".join(positive[1:-1]) in text for text in documents)
        drawn.add((index, *example.input_ids))
    assert len(drawn) > 1.7 * len(examples)
    workspace.train(**settings, steps=30, eval_every=30, optimizer__lr=0.01, data__holdout=0.2)
    first, last = workspace.series(key="eval_loss")
    assert last < first


def test_each_epoch_draws_other_negatives(workspace):
    settings = on_pairs(workspace, make_pairs(2, negatives=6), objective__max_negatives=2)
    examples = data_of(workspace.experiment(**settings)).train_examples
    drawn = [examples.build(0, epoch).targets["sequences"].labels[:, 1].tolist() for epoch in range(20)]
    assert {(len(set(texts)), *texts[:2]) for texts in drawn} == {(4, *drawn[0][:2])}
    assert len({text for texts in drawn for text in texts[2:]}) == 6


@pytest.mark.parametrize("block", [1, 3, 8])
def test_blocks_of_a_mixture_have_one_source_and_skip_no_example(block):
    streams = [Stream(size, seed) for seed, size in enumerate((50, 7, 21))]
    mixture = Mixture(streams, [3, 1, 2], block)
    examples, _ = mixture.take(np.arange(60 * block))
    sources = mixture.source_of(examples)
    assert (sources.reshape(-1, block) == sources[::block, None]).all()
    assert np.bincount(sources).tolist() == [30 * block, 10 * block, 20 * block]
    assert (examples[sources == 0] == streams[0].take(np.arange(30 * block))[0]).all()
    for position in range(40):
        assert mixture.source_positions(position) == np.bincount(sources[:position], minlength=3).tolist()


def test_each_step_has_one_source(workspace):
    files = [str(write_records(workspace.folder / f"{n}.jsonl", make_pairs(20, seed=n))) for n in range(2)]
    settings = {"objective__name": "contrastive", "data__train": files, "data__temperature": 1}
    workspace.train(**settings, objective__one_source_per_batch=True)
    taken = np.diff([[0, *workspace.series(key=f"source_{number}_tokens")] for number in range(2)]) > 0
    assert taken.sum(0).tolist() == [1] * 6 and taken.any(1).all()


def test_a_prepared_store_is_tied_to_its_prefixes(workspace):
    settings = on_pairs(workspace, make_pairs(negatives=1), **PREFIXES)
    pretrain.prepare(workspace.experiment(**settings), str(store := workspace.folder / "store"))
    workspace.train(**settings)
    workspace.train("stored", **settings | {"data__train": store})
    assert workspace.series("stored") == workspace.series()
    with pytest.raises(UserError, match="tokenized for contrastive with the prefixes 'ban '"):
        workspace.train("other", objective__name="contrastive", data__train=store)


def test_a_plan_counts_the_second_forward_pass(workspace):
    whole, parts = (
        pretrain.plan(workspace.experiment(**on_pairs(workspace, **PREFIXES, batch__micro_tokens=tokens)))
        for tokens in (4096, 24)
    )
    assert whole["accumulation"] == 1 and whole["host_seconds_per_step"] > 0
    expected = 1 + (1 - 1 / parts["accumulation"]) / 3
    assert parts["flops_per_token"] / whole["flops_per_token"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"batch__sequences": 1}, "other pairs of its batch"),
        ({"batch__sequences": None, "batch__tokens": 30}, "other pairs of its batch"),
        ({"objective__matryoshka_dims": [32]}, "has 32, but an embedding has 16"),
        ({"objective__one_source_per_batch": True}, "data.train is one source"),
        ({"objective__one_source_per_batch": True, "data__temperature": 1, "batch__ramp": 2}, "fixed number"),
        ({"objective__pairs": "spans", "objective__max_negatives": 1}, "no effect with objective.pairs: spans"),
        ({"model__name": "gpt2-tiny", "model__overrides": {}}, "needs an encoder"),
        ({"compress__width": 8}, "cannot be combined with contrastive"),
        ({"steps": None, "phases": [{"steps": 1}, {"steps": 1, "objective": {"pooling": "cls"}}]}, "pooling differs"),
    ],
)
def test_mistakes_are_refused(workspace, more, message):
    with pytest.raises(UserError, match=message):
        workspace.train(**on_pairs(workspace, **more))


def test_the_card_of_an_embedding_model_runs(workspace, monkeypatch, capsys):
    monkeypatch.chdir(folder := workspace.train(**on_pairs(workspace, steps=1)).output / "model")
    capsys.readouterr()
    exec((folder / "README.md").read_text().partition("```python\n")[2].partition("```")[0], {})
    assert "tensor([[" in capsys.readouterr().out
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["BertModel"]
