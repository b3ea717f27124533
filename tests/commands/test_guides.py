"""The guides' commands, YAML and Python are read from their pages and run in order, at a tiny size and offline."""

import csv
import dataclasses
import functools
import json
import math
import random
import re
import shlex
from pathlib import Path

import huggingface_hub
import pyarrow.parquet
import pytest
import torch
import transformers
import yaml

import pretrain
from pretrain.main import main
from tests.support.embeddings import make_pairs, write_records, write_retrieval, write_sentence_transformer
from tests.support.hub import hub_with
from tests.support.workspace import PIECES, ROOT, SHAPE, WORDS, make_documents

pytestmark = pytest.mark.slow

GUIDES = ROOT / "docs/guides"
HUB_ID = "google-bert/bert-base-uncased"
STEPS = 10
TINY = {
    "model": {"overrides": SHAPE},
    "batch": {"sequences": 8, "tokens": None},
    "steps": STEPS,
    "epochs": None,
    "log_every": 1,
    "device": "cpu",
    "deepspeed": "zero0_fp32",
}
"""Layered over every experiment of a guide. Nothing else is changed."""
BLOCK = re.compile(r"(?m)^```(\w+)\n((?s:.*?))^```|^    (\S(?:.*\\\n)*.*)")


@dataclasses.dataclass
class Transcript:
    results: dict = dataclasses.field(default_factory=dict)
    """What each command printed with --json, by its first two words."""
    variables: dict = dataclasses.field(default_factory=dict)
    printed: str = ""
    """The variables and the output of the Python blocks."""
    other_commands: list = dataclasses.field(default_factory=list)


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """A function that does what a guide says, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    Path("tiny.yaml").write_text(yaml.safe_dump(TINY))
    shrink = ["--config", "tiny.yaml"]
    # In the module's dictionary, so that undoing it leaves the lazy import as it was.
    monkeypatch.setitem(vars(pretrain), "load_experiment", functools.partial(pretrain.load_experiment, flags=shrink))

    def run_command(words):
        has_json = words[0] not in ("train", "report")
        has_experiment = words[0] not in ("report", "convert")
        first_phase = [f"--phases.causal.steps={STEPS}"] * ("cpu_30min" in words)
        status = main([*words, *shrink * has_experiment, *first_phase, *["--json"] * has_json])
        output = capsys.readouterr()
        assert status == 0, (words, output.err)
        return json.loads(output.out) if has_json else None

    def run_guide(name):
        transcript = Transcript()
        for language, code, command in BLOCK.findall((GUIDES / name).read_text()):
            if language == "yaml":
                Path(re.match(r"# (\S+)\n", code)[1]).write_text(code)
            elif language:
                exec(code, transcript.variables)
                transcript.printed += capsys.readouterr().out
            elif (words := shlex.split(command.replace("\\\n", "")))[:2] == ["pretrain", "migrate"]:
                assert main(words[1:-2]) == 0  # the last two redirect its output
                Path(words[-1]).write_text(capsys.readouterr().out)
                transcript.other_commands.append(words[words.index("--") + 1 : -2])
            elif words[0] == "pretrain":
                transcript.results[" ".join(words[1:3])] = run_command(words[1:])
            else:
                transcript.other_commands.append(words)
        return transcript

    return run_guide


def write_text(path, documents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(document.replace("\n", " ") + "\n" for document in documents))


def write_labelled(documents):
    with Path("labelled.csv").open("w", newline="") as file:
        labels = ["long" if len(text) > 40 else "short" for text in documents]
        csv.writer(file).writerows([("text", "label"), *zip(documents, labels, strict=True)])


def write_hub_model():
    """A local folder hides the hub id of the same name, so the guides need no editing."""
    pieces = [*PIECES, *(f"##{word}" for word in WORDS)]
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(pieces), **SHAPE))
    model.save_pretrained(HUB_ID)
    transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)}).save_pretrained(HUB_ID)
    return model


def logged(run, key):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def settings(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def table(heading):
    """The cells of the rows under a heading of the guide for users of Trainer."""
    section = (GUIDES / "from-trainer.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("|")]
    assert rows[2:], heading
    return rows[2:]


def test_every_guide_has_a_test():
    tested = re.findall(r'= follow\("(.*?)"\)', Path(__file__).read_text())
    assert sorted(tested) == sorted(page.name for page in GUIDES.glob("*.md"))


def test_a_model_for_a_new_language(follow):
    documents = make_documents(120)
    write_text("corpus/text.txt", documents)
    write_text("validation.txt", make_documents(10, seed=1))
    write_labelled(documents)
    transcript = follow("new-language.md")
    results, variables = transcript.results, transcript.variables
    assert not transcript.other_commands
    assert len(logged("runs/trial", "loss")) == 2 * STEPS

    tokenizer = variables["tokenizer"]
    assert variables["sentence"] in transcript.printed  # although the corpus has none of its capitals or umlauts
    assert len(tokenizer.tokenize(f" {WORDS[0]}")) == 1
    lines = Path("corpus/text.txt").read_text().splitlines()
    prepared = results["prepare --config"]
    assert (prepared["records"], prepared["tokens"]) == (120, sum(len(tokenizer.tokenize(line)) for line in lines))

    model = variables["fill_mask"].model
    assert isinstance(model, transformers.ModernBertForMaskedLM)
    assert variables["fill_mask"].tokenizer.get_vocab() == tokenizer.get_vocab()
    assert len(variables["predictions"]) == 5
    assert all(math.isfinite(prediction["score"]) for prediction in variables["predictions"])
    plan = results["plan --config"]
    assert (plan["ranks"], plan["parameters"]) == (8, model.num_parameters())

    first, last = logged("runs/language", "eval_loss")
    assert last < first
    assert results["evaluate runs/language"]["loss"] == pytest.approx(last, rel=1e-5)
    assert results["evaluate runs/language"]["bits_per_byte"] > 0
    assert "language" in Path("report.html").read_text()
    tuned, baseline = results["finetune runs/language"], results["finetune runs/language/model/config.json"]
    assert len(tuned["seeds"]) == len(baseline["seeds"]) == 3
    assert tuned["mean"]["loss"] != baseline["mean"]["loss"]


def test_from_a_web_corpus_to_a_run(follow, monkeypatch):
    pytest.importorskip("datatrove")
    rng = random.Random(0)
    good = [" ".join(rng.choices(WORDS, k=300)) for _ in range(60)]
    rows = [(text, 0.99) for text in [*good, *good[:7], *(f"{text} ban" for text in good[7:10])]]
    rows += [("zzzz " * 99, 0.2)] * 5 + [("ban bat", 0.99)] * 4 + [("ban bat ben " * 40, 0.99)] * 2
    files = {}
    for number in range(3):
        texts, scores = zip(*rows[27 * number : 27 * (number + 1)], strict=True)
        pyarrow.parquet.write_table(pyarrow.table({"text": texts, "language_score": scores}), "part.parquet")
        files[f"data/deu_Latn/train/000_{number:05}.parquet"] = Path("part.parquet").read_bytes()
    with hub_with(files, monkeypatch):
        transcript = follow("web-corpus.md")
    assert transcript.other_commands == [["pip", "install", ".[all,datatrove]"]]

    tokenizer, prepared = (
        transformers.AutoTokenizer.from_pretrained("runs/web/model"),
        transcript.results["prepare --config"],
    )
    assert len(tokenizer.tokenize(f" {WORDS[0]}")) == 1 < len(tokenizer.tokenize(" zzzz"))
    assert (prepared["records"], prepared["tokens"]) == (60, sum(len(tokenizer.tokenize(text)) for text in good))
    removed = {"field": 5, "length": 4, "gopher_repetition": 2, "near_duplicate": 10}
    assert {step: count for step, count in prepared["removed"].items() if count} == removed
    assert settings("runs/web")["data"]["train"] == prepared["stores"]
    assert len(logged("runs/web", "loss")) == STEPS


def test_adapting_a_model_to_a_domain(follow):
    term = WORDS[-1] + WORDS[-2]
    documents = [text.replace(WORDS[0], term) for text in make_documents(130)]
    write_text("domain/train/text.txt", documents[:120])
    write_text("domain/validation.txt", documents[120:])
    write_text("general/train/text.txt", make_documents(60, seed=1))
    write_text("general/validation.txt", make_documents(10, seed=2))
    write_labelled(documents)
    write_hub_model()
    transcript = follow("domain-adaptation.md")
    results, variables = transcript.results, transcript.variables
    assert not transcript.other_commands
    assert max(logged("runs/quick", "lr")) <= 5e-5

    before, after = variables["evaluations"]
    assert (before["step"], after["step"]) == (0, STEPS)
    assert after["eval_domain_loss"] < before["eval_domain_loss"]
    for model, line in ((HUB_ID, before), ("runs/domain", after)):
        for name, scores in results[f"evaluate {model}"]["sets"].items():
            assert scores["loss"] == pytest.approx(line[f"eval_{name}_loss"], rel=1e-5)
    assert logged("runs/domain", "source_0_epoch")[-1] * 120 == pytest.approx(0.9 * 8 * STEPS)

    assert variables["new_words"] == [term]
    assert [len(variables[name].tokenize(term)) for name in ("original", "extended")] == [2, 1]
    assert results["evaluate runs/domain-words"]["sets"]["domain"]["bits_per_byte"] > 0

    original, adapted = results[f"finetune {HUB_ID}"], results["finetune runs/domain"]
    assert len(original["seeds"]) == len(adapted["seeds"]) == 3
    assert variables["predictions"][0]["label"] in ("long", "short")


def test_from_domain_text_to_a_search_model(follow):
    start = Path("sentence-transformers/all-MiniLM-L6-v2")
    write_sentence_transformer(start)
    write_text("domain/text.txt", make_documents(120))
    write_records(Path("pairs.jsonl"), make_pairs(96))
    write_retrieval(Path("search"))
    transcript = follow("search-model.md")
    assert transcript.other_commands == [["pip", "install", ".[onnx]", "sentence-transformers"]]

    scores = [transcript.results[f"evaluate {model}"]["retrieval"] for model in (start, "runs/spans", "runs/search")]
    assert [one["queries"] for one in scores] == [35] * 3
    assert [settings(run)["objective"]["pairs"] for run in ("runs/spans", "runs/search")] == ["spans", "records"]
    variables = transcript.variables
    torch.testing.assert_close(torch.from_numpy(variables["onnx_scores"]), variables["scores"])
    before, after = (type(variables["model"])(str(folder)).encode(WORDS[0]) for folder in (start, "runs/search/model"))
    assert 0.9 < before @ after < 1 - 1e-6


def test_a_new_vocabulary_for_a_trained_model(follow):
    term = WORDS[-1] + WORDS[-2]
    documents = [text.replace(WORDS[0], term) for text in make_documents(130)]
    write_text("corpus/text.txt", documents[:120])
    write_text("validation.txt", documents[120:])
    original = write_hub_model().get_input_embeddings().weight
    transcript = follow("new-vocabulary.md")
    results, fill_mask = transcript.results, transcript.variables["fill_mask"]
    assert not transcript.other_commands

    pieces = transformers.AutoTokenizer.from_pretrained(HUB_ID)(term, add_special_tokens=False)["input_ids"]
    (token,) = fill_mask.tokenizer(term.upper(), add_special_tokens=False)["input_ids"]
    moved = (fill_mask.model.get_input_embeddings().weight[token] - original[pieces].mean(0)).abs().max()
    assert len(pieces) == 2
    assert 0 < moved < STEPS * 2e-4
    named, own = map(transformers.AutoTokenizer.from_pretrained, ("runs/named/model", "my-tokenizer"))
    assert named.get_vocab() == own.get_vocab()
    assert results["evaluate runs/vocabulary"]["loss"] == pytest.approx(
        logged("runs/vocabulary", "eval_loss")[-1], rel=1e-5
    )
    assert results[f"evaluate {HUB_ID}"]["bits_per_byte"] != results["evaluate runs/vocabulary"]["bits_per_byte"]
    assert len(transcript.variables["predictions"]) == 5


def test_training_in_phases(follow, monkeypatch):
    write_text("web/text.txt", make_documents(120))
    write_text("books/text.txt", make_documents(60, seed=1))
    Path("tiny.yaml").write_text(yaml.safe_dump({key: value for key, value in TINY.items() if key != "steps"}))
    lengths, real_main = [f"--phases.{name}.steps=2" for name in ("main", "long", "decay")], main
    monkeypatch.setitem(globals(), "main", lambda words: real_main(words + lengths * (words[0] != "evaluate")))
    transcript = follow("phases.md")
    results, losses = transcript.results, transcript.variables["losses"]
    assert not transcript.other_commands
    assert [phase["name"] for phase in results["plan --config"]["phases"]] == list(losses) == ["main", "long", "decay"]
    assert results["prepare --config"]["records"] == 180
    assert results["evaluate runs/phases"]["loss"] == pytest.approx(losses["decay"], rel=1e-5)
    assert logged("runs/phases", "lr")[1:5] == [8e-4] * 4
    assert logged("runs/phases", "phase").count("more") == 20 + 1
    config = transformers.AutoConfig.from_pretrained("runs/phases/model")
    assert config.rope_parameters["full_attention"]["rope_theta"] == 160000


def test_training_from_python(follow, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", "cache/datasets")
    documents = make_documents(70)
    write_text("corpus.txt", documents)
    write_labelled(documents[:40])
    original = write_hub_model()
    transcript = follow("python.md")
    model, adapted, reloaded = (transcript.variables[name] for name in ("model", "adapted", "reloaded"))

    exported = transformers.AutoModelForMaskedLM.from_pretrained("runs/python/model")
    torch.testing.assert_close(model.state_dict(), exported.state_dict(), rtol=0, atol=0)
    assert 0 < (model.get_input_embeddings().weight - original.get_input_embeddings().weight).abs().max() < 1e-3
    torch.testing.assert_close(adapted.state_dict(), reloaded.state_dict(), rtol=0, atol=0)
    assert adapted.adapter.bias.any()
    assert torch.equal(adapted.get_input_embeddings().weight, original.get_input_embeddings().weight)
    measured = transcript.variables["Confidence"]().on_measure(reloaded, transcript.variables["tokenizer"], 0)
    assert logged("runs/adapter", "top_probability") == [pytest.approx(measured["top_probability"].item())]

    plan, scores, tuned = (transcript.variables[name] for name in ("plan", "scores", "tuned"))
    assert (plan["ranks"], plan["parameters"]) == (8, model.num_parameters())
    assert scores["bits_per_byte"] > 0
    assert list(tuned["seeds"]) == [1, 2]
    half = transformers.AutoModelForSequenceClassification.from_pretrained("runs/half", dtype="auto")
    assert (half.dtype, sorted(half.config.label2id)) == (torch.bfloat16, ["long", "short"])


def test_sweeping_over_settings(follow):
    write_text("corpus/text.txt", make_documents())
    write_text("validation.txt", make_documents(2, seed=1))
    transcript = follow("sweeps.md")
    first, more, tokenizers = (transcript.results[f"sweep --{flag}"] for flag in ("config", "vary", "output"))
    assert not transcript.other_commands
    assert [len(one["runs"]) for one in (first, more, tokenizers)] == [2, 4, 2]
    assert {run["output"] for run in first["runs"]} < {run["output"] for run in more["runs"]}
    assert [mean["settings"]["optimizer.lr"] for mean in more["means"]] == [3e-3, 3e-4]
    trial = "runs/sweep/optimizer.lr=0.003"
    assert transcript.results[f"evaluate {trial}"]["loss"] == pytest.approx(logged(trial, "eval_loss")[-1], rel=1e-5)

    assert tokenizers["ranked_by"] == "bits_per_byte"
    assert tokenizers["best"]["score"] == pytest.approx(
        pretrain.evaluate(tokenizers["best"]["output"])["bits_per_byte"]
    )
    assert tokenizers["best"]["eval_loss"] > tokenizers["runs"][1]["eval_loss"]  # which would have ranked them wrongly


def test_coming_from_trainer(follow):
    write_text("train.txt", make_documents())
    write_text("validation.txt", make_documents(10, seed=1))
    original = write_hub_model()
    transcript = follow("from-trainer.md")

    ((_, script, *flags),) = transcript.other_commands
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    theirs, rest = parser.parse_known_args(flags)
    ours = yaml.safe_load(Path("mlm.yaml").read_text())
    data, optimizer = ours["data"], settings("runs/mlm")["optimizer"]
    assert [script, *rest] == [
        *("run_mlm.py", "--model_name_or_path", ours["model"]["name"]),
        *("--train_file", *data["train"], "--validation_file", *data["eval"]),
        *("--line_by_line", "--max_seq_length", str(data["max_length"])),
    ]
    assert ours["batch"]["sequences"] == theirs.per_device_train_batch_size * theirs.gradient_accumulation_steps
    assert (ours["epochs"], ours["seed"]) == (theirs.num_train_epochs, theirs.seed)
    assert optimizer["betas"] == [theirs.adam_beta1, theirs.adam_beta2]
    assert (optimizer["eps"], optimizer["weight_decay"]) == (theirs.adam_epsilon, theirs.weight_decay)
    warmup = math.ceil(theirs.warmup_steps * STEPS)
    sgd = torch.optim.SGD(original.parameters(), theirs.learning_rate)
    (factor,) = transformers.get_scheduler(theirs.lr_scheduler_type, sgd, warmup, STEPS).lr_lambdas
    assert logged("runs/mlm", "lr") == pytest.approx([theirs.learning_rate * factor(step) for step in range(STEPS)])

    result, model = transcript.variables["result"], transcript.variables["model"]
    assert logged(result.output, "loss") == logged("runs/mlm", "loss") == logged(theirs.output_dir, "loss")
    assert f"step {STEPS}: perplexity {math.exp(result.eval_loss):.2f}" in transcript.printed
    moved = (model.get_input_embeddings().weight - original.get_input_embeddings().weight).abs().max()
    assert 0 < moved < STEPS * theirs.learning_rate  # it began from the hub model's weights


def test_the_tables_for_users_of_trainer_have_its_arguments_and_the_real_defaults(workspace):
    defaults = {field.name: field.default for field in dataclasses.fields(transformers.TrainingArguments)}
    arguments = [name for row in table("`TrainingArguments`") for name in re.findall(r"`(.*?)`", row[0])]
    assert [name for name in arguments if name not in defaults] == []

    kept = ("--output", "--model", "--tokenizer", "--data", "--device", "--deepspeed")
    pretrain.train(pretrain.load_experiment(flags=[flag for flag in workspace.flags() if flag.startswith(kept)]))
    ours = settings(workspace.folder / "run")
    for argument, their_default, key, our_default in table("Defaults that differ"):
        assert defaults[argument.strip("`")] == float(their_default), argument
        assert functools.reduce(dict.get, key.strip("`").split("."), ours) == float(our_default), key


def test_the_tables_for_users_of_trainer_name_real_keys():
    keys = set(re.findall(r"(?m)^\| (`.*?`)", (ROOT / "docs/configuration.md").read_text()))
    rows = table("`TrainingArguments`") + table("Flags of `run_mlm.py`")
    assert [key for row in rows for key in row[1].split(", ") if key not in keys] == []
