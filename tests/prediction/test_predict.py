"""Each record's prediction is that of stock transformers, and together they give the metrics of `evaluate`."""

import json

import pytest
import torch
import transformers
from scipy import stats

import pretrain
from pretrain.main import main
from pretrain.objectives.task_metrics import entity_metrics
from tests.support.labelled import write_labelled
from tests.support.processes import Job
from tests.support.workspace import PIECES, SHAPE, engine_json, make_documents, write_jsonl

pytestmark = pytest.mark.slow

LENGTH = 16
CLASSES = ["no", "yes", "maybe"]
TEXTS = ["Ban bats den.", "", "kit [SEP] été", "Ban bats den.", "Total", "ban bat ben " * 9]


def stock(workspace, head, names=(), **config):
    """A model's folder, the model and its tokenizer."""
    folder, pieces = workspace.folder / "stock", {piece: n for n, piece in enumerate([*PIECES, "##s", "?"])}
    tokenizer = transformers.BertTokenizer(pieces, do_lower_case=True, model_max_length=LENGTH)
    config |= {"id2label": dict(enumerate(names))} if names else {}
    torch.manual_seed(0)
    model = getattr(transformers, f"BertFor{head}")(
        transformers.BertConfig(vocab_size=len(pieces), initializer_range=0.5, **SHAPE, **config)
    )
    for one in (model, tokenizer):
        one.save_pretrained(folder)
    return folder, model.eval().requires_grad_(False), tokenizer


def settings(workspace, **data):
    return pretrain.Experiment(data={"cache": str(workspace.folder / "cache"), **data}, device="cpu")


def logits_of(model, tokenizer, *texts):
    inputs = tokenizer(*texts, truncation=True, split_special_tokens=True, return_tensors="pt")
    return model(**inputs).logits[0]


def command(workspace, model, data, output="out.jsonl"):
    folder = workspace.folder
    return ["predict", str(model), "--data", str(data), f"--output={folder / output}", f"--data.cache={folder}/cache"]


def lines_of(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_every_line_gets_the_classes_of_the_stock_model(workspace, capsys):
    folder, model, tokenizer = stock(workspace, "SequenceClassification", CLASSES)
    (data := workspace.folder / "lines.txt").write_text("\n".join(TEXTS) + "\n")
    capsys.readouterr()
    assert main([*command(workspace, folder, data, "new/out.jsonl"), "--json"]) == 0
    printed, output = capsys.readouterr(), workspace.folder / "new/out.jsonl"
    counts = {"records": 6, "empty": 1, "truncated": 1, "not_finite": 0, "error": 0}
    assert json.loads(printed.out) == {"objective": "cls", "output": str(output), **counts}
    assert "1 of 6 records are longer than 16 tokens" in printed.err
    for index, (line, text) in enumerate(zip(lines_of(output), TEXTS, strict=True)):
        expected = dict(zip(CLASSES, logits_of(model, tokenizer, text).softmax(-1).tolist(), strict=True))
        assert line["probabilities"] == pytest.approx(expected, abs=1e-5)
        assert (line["index"], line["label"]) == (index, max(expected, key=expected.get))
        assert line["score"] == line["probabilities"][line["label"]]
        assert (line.get("empty", False), line.get("truncated", False)) == (index == 1, index == 5)


def test_pairs_get_the_stock_models_numbers_and_evaluates_correlation(workspace):
    folder, model, tokenizer = stock(workspace, "SequenceClassification", ["score"])
    documents = make_documents(40)
    rows = [{"id": f"r{n}", "text": documents[n], "text_pair": documents[-n], "label": n / 7} for n in range(20)]
    predictions = pretrain.predict(folder, rows, settings(workspace))
    scores = [line["score"] for line in predictions]
    assert [line["id"] for line in predictions] == [row["id"] for row in rows]
    expected = [logits_of(model, tokenizer, row["text"], row["text_pair"]).item() for row in rows]
    assert scores == pytest.approx(expected, abs=1e-4)
    lengths = [len(tokenizer(row["text"], row["text_pair"])["input_ids"]) for row in rows]
    assert ["truncated" in line for line in predictions] == [length > LENGTH for length in lengths]
    metrics = pretrain.evaluate(folder, settings(workspace), eval_data=rows)
    assert stats.pearsonr(scores, [row["label"] for row in rows])[0] == pytest.approx(metrics["pearson"], abs=1e-5)


@pytest.mark.parametrize(
    ("trained", "other", "message", "meant"),
    [("pairs", "cls", "trained on pairs", "none"), ("cls", "pairs", "trained on single texts", "text_pair")],
)
def test_a_run_takes_the_kind_of_records_that_it_was_trained_on(workspace, trained, other, message, meant):
    own, others = (write_labelled(workspace.folder / f"{kind}.jsonl", kind, 16) for kind in (trained, other))
    run = workspace.train(objective__name="cls", data__train=workspace.folder / f"{trained}.jsonl", steps=1).output
    assert len(pretrain.predict(run, own)) == 16
    with pytest.raises(pretrain.UserError, match=message):
        pretrain.predict(run / "model", others)
    assert len(pretrain.predict(run, others, settings(workspace, target_column=meant))) == 16


def test_several_classes_are_those_above_one_half(workspace):
    kind = "multi_label_classification"
    folder, model, tokenizer = stock(workspace, "SequenceClassification", CLASSES, problem_type=kind)
    texts = make_documents(12)
    predictions = pretrain.predict(folder, texts, settings(workspace), top_k=2)
    assert len({tuple(line["labels"]) for line in predictions}) > 1
    for line, text in zip(predictions, texts, strict=True):
        expected = dict(zip(CLASSES, logits_of(model, tokenizer, text).sigmoid().tolist(), strict=True))
        assert line["labels"] == [name for name in CLASSES if expected[name] > 0.5]
        assert list(line["probabilities"]) == sorted(expected, key=expected.get, reverse=True)[:2]
        assert line["probabilities"] == pytest.approx({key: expected[key] for key in line["probabilities"]}, abs=1e-5)


def test_running_text_gets_the_entities_of_the_pipeline(workspace):
    folder, model, tokenizer = stock(workspace, "TokenClassification", ["O", "B-X", "I-X", "B-Y"])
    texts = ["  Bans bat,\r\nden kit.", "lot 中文 nuts pit sen", "bet din don dun ken", "mat men rat sit"]
    *predictions, empty = pretrain.predict(folder, [*texts, " "], settings(workspace))
    assert (empty["words"], empty["entities"], empty["empty"]) == ([], [], True)
    assert predictions[1]["words"] == ["lot", "中", "文", "nuts", "pit", "sen"]
    pipeline = transformers.pipeline("ner", model=model, tokenizer=tokenizer, aggregation_strategy="first")
    assert sum(len(line["entities"]) for line in predictions) > 4
    for line, text in zip(predictions, texts, strict=True):
        assert [text[start:end] for start, end in line["offsets"]] == line["words"]
        for ours, theirs in zip(line["entities"], pipeline(text), strict=True):
            assert all(ours[key] == theirs[key] for key in ("entity_group", "start", "end"))
            assert ours["score"] == pytest.approx(theirs["score"], abs=1e-5)
            assert ours["word"] == text[ours["start"] : ours["end"]]


def test_a_runs_tags_give_the_metrics_that_it_logged_even_in_split_sentences(workspace):
    rows = write_labelled(data := workspace.folder / "tags.jsonl", "tagging", 24)
    write_labelled(train := workspace.folder / "train.jsonl", "tagging", 24, seed=1)
    for file in (train, data):
        file.write_text(file.read_text().replace("tokens", "mots"))
    run = {"objective__name": "tagging", "data__max_length": 6, "data__text_column": "mots", "eval_every": 12}
    workspace.train(**run, data__train=str(train), data__eval=str(data), steps=12, optimizer__lr=2e-2)
    predictions = pretrain.predict(workspace.folder / "run", data)
    assert [line["words"] for line in predictions] == [row["tokens"] for row in rows]
    true, found = ([tag for one in lines for tag in [*one["tags"], "O"]] for lines in (rows, predictions))
    logged = workspace.lines(having="eval_f1")[-1]
    assert logged["eval_f1"] > 0
    assert entity_metrics(true, found, set())["f1"] == pytest.approx(logged["eval_f1"])
    assert sum(len(line["entities"]) for line in predictions) > 0


def test_answers_are_the_best_spans_of_the_stock_model_and_give_evaluates_score(workspace):
    folder, model, tokenizer = stock(workspace, "QuestionAnswering")
    contexts = ["  Bans den, kit lot.", "men nut pit rat sit", " ".join(make_documents(3)) * 3]
    paragraphs = [{"context": text, "qas": [{"id": f"q{n}", "question": "ban?"}]} for n, text in enumerate(contexts)]
    (data := workspace.folder / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    predictions = pretrain.predict(folder, data, settings(workspace))
    assert [line["id"] for line in predictions] == ["q0", "q1", "q2"]
    for line, context in zip(predictions[:2], contexts, strict=False):
        inputs = tokenizer("ban?", context, return_tensors="pt")
        output, inside = model(**inputs), [n for n, side in enumerate(inputs.sequence_ids()) if side == 1]
        spans = [(a, b) for a in inside for b in inside if a <= b]
        score, first, last = max((output.start_logits[0, a] + output.end_logits[0, b], a, b) for a, b in spans)
        assert (line["start"], line["end"]) == (inputs.token_to_chars(first).start, inputs.token_to_chars(last).end)
        assert line["score"] == pytest.approx(score.item(), abs=1e-4)
    for line, paragraph in zip(predictions, paragraphs, strict=True):  # which checks the offsets too
        paragraph["qas"][0]["answers"] = [{"text": line["answer"], "answer_start": line["start"]}]
    data.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    assert pretrain.evaluate(folder, settings(workspace), eval_data=data)["exact_match"] == 1


def test_masks_are_filled_as_by_the_pipeline(workspace):
    _, model, tokenizer = stock(workspace, "MaskedLM")
    texts = ["Ban [MASK] den [MASK].", "no mask", "[MASK] " + "kit " * 30 + "den [MASK]"]
    two, none, long = pretrain.predict(model, texts, settings(workspace, max_length=LENGTH), tokenizer=tokenizer)
    pipeline = transformers.pipeline("fill-mask", model=model, tokenizer=tokenizer)
    expected = [*pipeline(texts[0]), pipeline("[MASK] " + "kit " * 13), pipeline("kit " * 12 + "den [MASK]")]
    assert (none["masks"], long["truncated"]) == ([], True)
    for ours, theirs in zip(two["masks"] + long["masks"], expected, strict=True):
        assert [(one["token"], one["token_str"]) for one in ours] == [(t["token"], t["token_str"]) for t in theirs]
        assert [one["score"] for one in ours] == pytest.approx([one["score"] for one in theirs], abs=1e-5)


def test_an_output_that_is_not_finite_becomes_null(workspace):
    folder, model, tokenizer = stock(workspace, "SequenceClassification", CLASSES)
    model.bert.embeddings.position_embeddings.weight[LENGTH - 1] = torch.nan
    model.save_pretrained(folder)
    output = workspace.folder / "out.jsonl"
    summary = pretrain.predict(folder, ["ban", "ban " * 20], settings(workspace), output=output)
    sound, broken = lines_of(output)
    assert (summary["not_finite"], broken["not_finite"], broken["label"], broken["score"]) == (1, True, None, None)
    assert sound["score"] == pytest.approx(logits_of(model, tokenizer, "ban").softmax(-1).max().item(), abs=1e-5)


def test_a_mistake_leaves_no_file(workspace, capsys):
    folder, *_ = stock(workspace, "MaskedLM")
    (broken := workspace.folder / "broken.jsonl").write_text('{"text": "[MASK]"}\n' * 600 + '{"text": 1}\n')
    for arguments, message in [
        (command(workspace, folder, workspace.corpus), "no text of"),
        (command(workspace, folder, broken), "line 601"),
        (command(workspace, folder, workspace.corpus, "corpus.jsonl"), "is the input"),
        ([*command(workspace, folder, broken), "--objective.name=lm"], "has no predictions"),
        (command(workspace, folder, folder), "is a folder"),
        (command(workspace, folder, workspace.folder / "b*.jsonl"), "is a pattern"),
        (["predict", str(folder), "--data", str(broken), str(workspace.corpus), "--output=o"], "takes one file"),
        ([*command(workspace, folder, broken), "--data", str(workspace.corpus)], "takes one file"),
        (["predict", str(folder), "--data", str(broken)], "required: --output"),
    ]:
        assert main(arguments) == 2
        assert message in capsys.readouterr().err
    assert not list(workspace.folder.glob("*out.jsonl*"))


@pytest.mark.integration
def test_two_ranks_that_share_the_weights_write_the_same_bytes(workspace):
    folder, *_ = stock(workspace, "SequenceClassification", CLASSES)
    data = write_jsonl(workspace.folder / "many.jsonl", make_documents(1100))
    assert main(command(workspace, folder, data, "one.jsonl")) == 0
    arguments = [*command(workspace, folder, data, "two.jsonl"), f"--deepspeed={json.dumps(engine_json(3))}"]
    job = Job(workspace.folder, arguments, ranks=2)
    assert job.statuses() == [0, 0], job.output
    assert job.output.count("Wrote 1,100 predictions") == 1
    assert (workspace.folder / "two.jsonl").read_bytes() == (workspace.folder / "one.jsonl").read_bytes()
    assert [line["index"] for line in lines_of(workspace.folder / "two.jsonl")] == list(range(1100))
