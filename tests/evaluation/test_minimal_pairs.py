import json
import lzma
import math

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers

import pretrain
from pretrain import UserError
from pretrain.build.minimal_pairs import read_pairs
from pretrain.commands import dispatch
from pretrain.config.experiment import DataConfig
from pretrain.evaluation.minimal_pairs import pair_scores
from pretrain.evaluation.standalone import pair_scoring
from tests.support.pairs import write_pairs
from tests.support.workspace import PIECES, SHAPE, WORDS, engine_json

ROWS = [("Ban bats, den.", "Ban bat den den."), ("kit été kinseds", "kits"), ("ban den", "den ban")]


def read(path, *arguments, **settings):
    return read_pairs(str(path), DataConfig(**settings), *arguments)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,Bad,Good\n1,"No, he go", He goes \n'),
        ("a.tsv", "grammatical\tungrammatical\nHe goes\tNo, he go\n"),
        ("a.json", '[\n{"good_sentence": " He goes", "bad_sentence": "No, he go", "uid": 7}]'),
        ("a.parquet", None),
    ],
)
def test_usual_columns_are_found(tmp_path, name, text):
    if text:
        (tmp_path / name).write_text(text)
    else:
        pyarrow.parquet.write_table(pyarrow.table({"sen": ["He goes"], "wrong_sen": ["No, he go"]}), tmp_path / name)
    assert [pair[:4] for pair in read(tmp_path / name)] == [("He goes", "No, he go", "a", "")]


def test_each_set_is_cut_by_itself_however_the_files_divide_them(tmp_path):
    rows = [
        {"sentence_good": f"{name}{n}", "sentence_bad": "x", "UID": name, "linguistics_term": term}
        for n in range(4)
        for name, term in (("a", "s-selection"), ("b", "binding"))
    ]
    (tmp_path / "both.jsonl.xz").write_bytes(lzma.compress("\n".join(map(json.dumps, rows)).encode()))
    assert [(pair.good, pair.set, pair.phenomenon) for pair in read(tmp_path, 1, 2)] == [
        ("a2", "a", "argument_structure"),
        ("b2", "b", "binding"),
    ]
    assert read(tmp_path, 1) + read(tmp_path, None, 1) == read(tmp_path)
    with pytest.raises(UserError, match="no set has more than 4 pairs"):
        read(tmp_path, None, 4)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "sentence1,sentence2\na b,b a\n", r"no column 'sentence_good'.*\n.*--pair_columns"),
        ("a.csv", "good,bad,correct,incorrect\na,b,c,d\n", "could be in 'good', 'correct'"),
        ("a.csv", "good,worse\na,b\n", "no column of bad sentences"),
        ("a.csv", "good,bad\na,b\nc,\n", "pair 2: a sentence is empty"),
        ("a.csv", "good,bad\n", "has no pairs"),
        ("a.jsonl", '{"good": "a", "bad": "b"}\n{"good": "a"}\n', "line 2: no field 'bad'"),
        ("a.jsonl", '{"good": null, "bad": "b"}\n{"good": "a", "bad": "b"}\n', "line 1: 'good' is null"),
        ("a.txt", "He goes.\nHe go.\n", "Name the columns"),
    ],
)
def test_unclear_files_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_columns_can_be_given_by_number(tmp_path):
    (tmp_path / "a.tsv").write_text("He go\tHe goes\nI is\tI am\n")
    assert [pair[:2] for pair in read(tmp_path / "a.tsv", None, 0, ["2", "1"])] == [
        ("He goes", "He go"),
        ("I am", "I is"),
    ]


def save_model(folder, family):
    pieces = {piece: number for number, piece in enumerate([*PIECES, "##s", "##ed"])}
    tokenizer = transformers.BertTokenizer(pieces, do_lower_case=True)
    if family in ("Roberta", "GPT2"):
        trained = tokenizers.ByteLevelBPETokenizer()
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"] if family == "Roberta" else ["<|endoftext|>"]
        trained.train_from_iterator([" ".join(WORDS)] * 2, 330, special_tokens=special, show_progress=False)
        learnt = json.loads(trained.to_str())["model"]
        tokenizer = getattr(transformers, f"{family}Tokenizer")(learnt["vocab"], list(map(tuple, learnt["merges"])))
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    sizes = SHAPE | {"vocab_size": len(tokenizer), "max_position_embeddings": 40, "initializer_range": 0.5}
    config = getattr(transformers, f"{family}Config")(**sizes, **ids)
    torch.manual_seed(0)
    model = (transformers.AutoModelForCausalLM if family == "GPT2" else transformers.AutoModelForMaskedLM).from_config(
        config
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


@torch.no_grad()
def plain_score(model, tokenizer, text, scoring="pll"):
    encoded, total = tokenizer(text), 0.0
    if tokenizer.mask_token is None:
        ids = torch.tensor([[tokenizer.bos_token_id, *encoded.input_ids]])
        return -model(ids, labels=ids).loss.item() * len(encoded.input_ids)
    words = encoded.word_ids()
    for at in range(1, len(words) - 1):
        hidden = [n for n in range(at, len(words)) if words[n] == words[at]] if scoring == "within_word" else [at]
        shown = [tokenizer.mask_token_id if n in hidden else token for n, token in enumerate(encoded.input_ids)]
        total += model(torch.tensor([shown])).logits[0, at].log_softmax(-1)[encoded.input_ids[at]].item()
    return total


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "Roberta", "ModernBert", "DebertaV2", "GPT2"])
def test_each_sentence_gets_the_score_of_a_plain_loop(tmp_path, family):
    model, tokenizer = save_model(tmp_path / "model", family)
    pairs = read(write_pairs(tmp_path / "pairs.jsonl", 12, ROWS))
    experiment = pretrain.load_experiment(flags=[f"--model.name={tmp_path}/model", "--batch.micro_tokens=1500"])
    with pair_scoring(experiment, pairs) as (evaluator, tokens):
        found = {scoring: pair_scores(evaluator, tokens, scoring) for scoring in ("pll", "within_word")}
    for scoring, scores in found.items():
        expected = [[plain_score(model, tokenizer, text, scoring) for text in pair[:2]] for pair in pairs]
        np.testing.assert_allclose(scores, expected, rtol=2e-5)
    assert np.allclose(*found.values()) == (family == "GPT2")


@pytest.mark.slow
def test_the_command_counts_ties_as_wrong_and_scores_text_only_on_request(workspace, capsys):
    model, tokenizer = save_model(folder := workspace.folder / "model", "Bert")
    file = write_pairs(workspace.folder / "many.jsonl", 10)
    ties = write_pairs(workspace.folder / "ties.jsonl", 0, [("Ban den", "ban den"), ("ban xyz", "ban zyx")])
    right = sum(plain_score(model, tokenizer, one.good) > plain_score(model, tokenizer, one.bad) for one in read(file))
    assert 0 < right < 10

    capsys.readouterr()
    assert dispatch(["evaluate", str(folder), "--json", "--minimal_pairs", str(file), str(ties)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report) == ["minimal_pairs"]
    metrics = report["minimal_pairs"]
    assert (metrics["accuracy"], metrics["pairs"], metrics["ties"]) == (right / 12, 12, 2)
    assert metrics["standard_error"] == pytest.approx(math.sqrt(right * (12 - right) / 12**3))
    assert {name: one["accuracy"] for name, one in metrics["sets"].items()} == {"many": right / 10, "ties": 0}

    experiment = pretrain.Experiment(deepspeed=engine_json(0, "bf16"))
    experiment.data.cache, experiment.data.max_length = str(workspace.folder / "cache"), 24
    both = pretrain.evaluate(model, experiment, tokenizer=tokenizer, minimal_pairs=ties, eval_data=["ban den " * 9])
    assert both["minimal_pairs"]["ties"] == 2
    assert both["loss"] > 0

    torch.nn.init.constant_(model.bert.embeddings.position_embeddings.weight[39], math.nan)
    model.save_pretrained(folder)
    broken = write_pairs(workspace.folder / "broken.jsonl", 0, [("ban", "ban " * 38)])
    metrics = pretrain.evaluate(folder, minimal_pairs=[file, broken])["minimal_pairs"]
    assert math.isnan(metrics["accuracy"])
    assert metrics["sets"]["many"]["accuracy"] == right / 10

    torch.nn.init.constant_(model.bert.encoder.layer[0].output.dense.weight, math.nan)
    model.save_pretrained(folder)
    with pytest.raises(UserError, match="outputs are NaN"):
        pretrain.evaluate(folder, minimal_pairs=file)


@pytest.mark.slow
def test_what_cannot_be_scored_is_refused_before_the_corpus_is_read(workspace):
    file = write_pairs(workspace.folder / "pairs.jsonl", 1, [("ban", "ban " * 600)])
    for settings, message in [
        ({}, "pair 2: a sentence has 602 tokens, but the model has 512 positions"),
        ({"objective__name": "electra", "model__name": "electra-tiny"}, "but the objective is electra"),
        ({"eval_every": 0}, "eval_every is 0"),
        ({"data__minimal_pairs": [], "data__pairs_per_set": 3}, "no effect without minimal pairs"),
    ]:
        with pytest.raises(UserError, match=message):
            workspace.train(**{"data__minimal_pairs": file, "eval_every": 1} | settings)
    assert not list(workspace.folder.glob("cache/shards/*"))
    transformers.BertForSequenceClassification(transformers.BertConfig(**SHAPE, vocab_size=9)).save_pretrained(
        workspace.folder / "cls"
    )
    with pytest.raises(UserError, match="but the objective is cls"):
        pretrain.evaluate(workspace.folder / "cls", minimal_pairs=file)
    with pytest.raises(UserError, match="no pairs are named"):
        pretrain.evaluate(workspace.folder / "cls", pairs_per_set=3)


@pytest.mark.slow
def test_a_run_logs_each_phases_accuracy_and_trains_as_without_it(workspace):
    file = write_pairs(workspace.folder / "pairs.jsonl", 60)
    phases = [{"name": "causal", "steps": 2, "objective": {"name": "lm"}}, {"name": "masked", "steps": 2}]
    settings = {"phases": phases, "steps": None, "model__overrides": SHAPE, "deepspeed": engine_json(3)}
    workspace.train("plain", **settings)
    workspace.train(**settings, eval_every=2, data__minimal_pairs=file, data__pairs_per_set=50)
    assert workspace.series() == workspace.series("plain")
    lines = workspace.lines(having="minimal_pairs_accuracy")
    assert [line["step"] for line in lines] == [0, 2, 4]
    workspace.corpus.unlink()  # the pairs alone need none of the run's data
    for name, line, scoring in [("run/checkpoints/step-2", lines[1], "log_likelihood"), ("run", lines[2], "pll")]:
        metrics = pretrain.evaluate(workspace.folder / name, minimal_pairs=file, pairs_per_set=50)["minimal_pairs"]
        assert (metrics["accuracy"], metrics["scoring"]) == (line["minimal_pairs_accuracy"], scoring)
