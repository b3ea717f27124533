"""Windows, answers and metrics of `qa`, against stock transformers."""

import importlib.util
import json
import math
import random
import sys
import types

import numpy as np
import pytest
import torch
import transformers

import pretrain
from benchmarks.stock_answers import stock_answers, stock_windows
from pretrain import UserError
from pretrain.build.data import load_data
from pretrain.data.store.questions import questions_in
from pretrain.main import dispatch
from pretrain.models.batch import PackedBatch
from pretrain.objectives.answer_metrics import answer_metrics
from tests.support import stages
from tests.support.objectives import small
from tests.support.questions import make_questions, write_rows, write_squad
from tests.support.transformers_4 import PACKAGES
from tests.support.workspace import PIECES, SHAPE, WORDS

pytestmark = pytest.mark.slow

LENGTH, STRIDE = 24, 6


def experiment_on(workspace, rows, **settings):
    file = write_rows(workspace.folder / "questions.jsonl", rows)
    defaults = {"objective__name": "qa", "objective__doc_stride": STRIDE, "data__train": file, "data__holdout": 0}
    return workspace.experiment(**defaults | settings)


@pytest.mark.parametrize(("family", "kind"), [("bert", "wordpiece"), ("roberta", "bpe"), ("deberta-v2", "unigram")])
def test_windows_labels_and_answers_equal_those_of_stock_transformers(workspace, family, kind):
    rows = [row | {"context": row["context"] + " Café 🙂 ünd"} for row in make_questions(2, unanswerable=True)]
    settings = {"model__name": f"{family}-tiny", "model__overrides": small(f"{family}-tiny"), "data__max_length": 48}
    settings |= {"tokenizer__name": None, "tokenizer__kind": kind, "tokenizer__vocab_size": 300}
    setup = stages.set_up(experiment_on(workspace, rows, objective__max_answer_length=4, **settings))
    task, tokenizer, stored = setup.inputs.objective, setup.inputs.tokenizer, setup.data.train_examples.every()
    found = []
    for row in rows:
        ours, theirs = task.windows_of(row["question"], row["context"]), []
        for window in stock_windows(tokenizer, row["question"], row["context"], 48, STRIDE):
            example = next(stored)
            assert example.input_ids.tolist() == window["inputs"]["input_ids"]
            types_ = window["inputs"].get("token_type_ids", [0])
            assert example.second_segment == (types_.index(1) if 1 in types_ else None)
            theirs.append(example.input_ids.tolist())
            first, last = example.targets["span"].labels.tolist()
            spans = list(window["offsets"].values())
            for text, start in zip(*row["answers"].values(), strict=True):
                assert bool(first) == (spans[0][0] <= start and start + len(text) <= spans[-1][1])
                assert (
                    not first
                    or row["context"][window["offsets"][first][0] : window["offsets"][last][1]].strip() == text
                )
            assert row["answers"]["text"] or (first, last) == (0, 0)
        assert [window.input_ids.tolist() for window in ours] == theirs
        with torch.no_grad():
            logits = task.predictions(task.head.predict(setup.model.eval(), PackedBatch.of(ours, task.terms))["span"])
        found.append(answer := task.answers(ours, logits.numpy())[0])
        assert answer.text == ("" if answer.start is None else row["context"][answer.start : answer.end])
    assert next(stored, None) is None and len(setup.data.train_examples) > len(rows)
    setup.model.restore()
    for part in (setup.model.stock, tokenizer):
        part.save_pretrained(workspace.folder / "stock")
    assert [answer.text for answer in found] == stock_answers(workspace.folder / "stock", rows, 48, STRIDE, 4, 0.0)


def test_a_long_question_gives_way_and_every_token_of_its_context_is_in_a_window(workspace, caplog):
    rows = [row | {"question": " ".join(WORDS[:40])} for row in make_questions(1)]
    inputs = stages.inputs_of(experiment := experiment_on(workspace, rows, objective__doc_stride=128))
    examples = load_data(experiment, inputs).train_examples
    assert "6 of 6 questions are cut" in caplog.text
    assert max(example.length for example in examples.every()) == LENGTH
    assert examples.tokens_per_epoch == sum(example.length for example in examples.every())
    windows = inputs.objective.windows_of(rows[0]["question"], " ".join(WORDS))
    seen = {token for window in windows for token in window.input_ids[window.place.positions].tolist()}
    assert seen == set(inputs.tokenizer.convert_tokens_to_ids(WORDS))
    assert inputs.objective.answers(inputs.objective.windows_of("ban", ""), np.zeros((2, LENGTH)))[0].text == ""


@pytest.mark.parametrize(("positions", "expected"), [(512, 384), (200, 200)])
def test_the_default_length_fits_the_model(workspace, positions, expected):
    shape = small("bert-tiny") | {"max_position_embeddings": positions}
    experiment = experiment_on(workspace, make_questions(1, longest=900), data__max_length=None, model__overrides=shape)
    assert stages.inputs_of(experiment).objective.max_length == expected


@pytest.mark.parametrize(("titles", "group"), [(20, "title"), (2, "context"), (0, "context")])
def test_the_split_keeps_articles_or_else_contexts_whole_and_a_draw_counts_questions(workspace, titles, group):
    rows = make_questions(20)
    rows = [row | {"title": f"t{number // 6 % titles}" if titles else None} for number, row in enumerate(rows)]
    random.Random(0).shuffle(rows)
    data = stages.data_of(experiment_on(workspace, rows, data__holdout=0.2))
    train, held = ({getattr(one, group) for one in questions_in(part)} for part in (data.train, data.validation))
    assert not train & held
    assert (data.train.num_documents, data.validation.num_documents) == (96, 24)
    few = stages.data_of(experiment_on(workspace, rows, data__holdout=0.2, data__max_examples=7))
    assert few.train.num_documents == 7 and few.validation.fingerprint == data.validation.fingerprint


def test_data_that_cannot_be_learned_or_split_is_refused(workspace):
    rows = make_questions(1, unanswerable=True)
    with pytest.raises(UserError, match=r"No question in .* has an answer"):
        stages.data_of(experiment_on(workspace, rows[:2]))
    with pytest.raises(UserError, match="too few different contexts"):
        stages.data_of(experiment_on(workspace, rows[2:4], data__holdout=0.1))


def test_a_model_from_python_trains_on_records_and_remembers_that_some_had_no_answer(workspace):
    config = transformers.AutoConfig.for_model("bert", vocab_size=len(PIECES), pad_token_id=0, **SHAPE)
    model, rows = transformers.AutoModelForQuestionAnswering.from_config(config), make_questions(2, unanswerable=True)
    experiment = workspace.experiment(
        objective__name="qa", model__name=None, model__overrides={}, data__train=[], steps=1
    )
    run = pretrain.train(experiment, train_data=rows, model=model).output
    assert model.config.has_null_label and transformers.AutoConfig.from_pretrained(run / "model").has_null_label


def official_metrics(monkeypatch):
    """transformers 4 has a copy of SQuAD's script. What that imports from its package plays no part in scoring."""
    if not (file := PACKAGES / "transformers/data/metrics/squad_metrics.py").is_file():
        pytest.skip("transformers 4.57 is not installed: `make test` does that")
    monkeypatch.setitem(sys.modules, "transformers.models.bert", types.SimpleNamespace(BasicTokenizer=None))
    spec = importlib.util.spec_from_file_location("transformers.data.metrics.squad_metrics", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_metrics_equal_those_of_the_official_script(monkeypatch):
    rng, words = random.Random(0), ["The", "a", "an,", "Oslo", "oslo.", "U.S.", "us", "(the)", "x-y", "É", "“the”", "!"]
    golds = [[" ".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(rng.randint(0, 3))] for _ in range(500)]
    guesses = ["  ".join(rng.choices(words, k=rng.randint(0, 4))) for _ in golds]
    examples = [types.SimpleNamespace(qas_id=n, answers=[{"text": t} for t in own]) for n, own in enumerate(golds)]
    theirs = official_metrics(monkeypatch).squad_evaluate(examples, dict(enumerate(guesses)))
    names = {"f1": "f1", "exact_match": "exact", "has_answer_f1": "HasAns_f1", "has_answer_exact_match": "HasAns_exact"}
    names["no_answer_accuracy"] = "NoAns_exact"
    assert answer_metrics(golds, guesses) == pytest.approx({ours: theirs[name] / 100 for ours, name in names.items()})


def test_finetune_finds_the_task_and_learns_it_and_the_export_gives_its_answers(workspace, capsys):
    start, rows = workspace.train("start", steps=1).output, make_questions(8, seed=1, unanswerable=True)
    train = write_squad(workspace.folder / "train.json", make_questions(30, unanswerable=True))
    dev, common = write_squad(workspace.folder / "dev.json", rows), ["--json", f"--data.cache={workspace.folder}/cache"]
    flags = [f"--data.train={train}", f"--data.eval={dev}", f"--output={workspace.folder}/tuned", "--seeds=1"]
    flags += ["--deepspeed={}", "--optimizer.name=adamw", "--optimizer.lr=1e-2", "--steps=60", "--batch.sequences=16"]
    capsys.readouterr()
    assert dispatch(["finetune", str(start), *common, *flags, f"--data.max_length={LENGTH}"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["objective"] == "qa"
    assert min(report["mean"][name] for name in ("has_answer_exact_match", "no_answer_accuracy")) > 0.9

    # Outside its run, the model's head and config must say all.
    folder = (workspace.folder / "tuned/model").rename(workspace.folder / "alone")
    assert transformers.AutoConfig.from_pretrained(folder).has_null_label
    golds = [row["answers"]["text"] for row in rows]
    for threshold, longest in ((None, 30), (1e9, 1)):
        settings = [f"--objective.null_threshold={json.dumps(threshold)}", f"--objective.max_answer_length={longest}"]
        settings += [f"--objective.doc_stride={STRIDE}", f"--data.eval={dev}"]
        assert dispatch(["evaluate", str(folder), *common, *settings]) == 0
        ours = json.loads(capsys.readouterr().out)
        theirs = answer_metrics(golds, stock_answers(folder, rows, LENGTH, STRIDE, longest, threshold or 0.0))
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs)
    assert ours["exact_match"] == 0 and math.isclose(ours["has_answer_f1"], 2 / 3, abs_tol=0.1)
    with pytest.raises(UserError, match="has no head for qa"):
        pretrain.evaluate(start / "model", eval_data=str(dev), objective="qa")
