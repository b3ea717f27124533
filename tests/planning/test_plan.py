"""Plans against real runs. Memory and time are compared in benchmarks/planning.py."""

import csv
import functools
import gzip
import io
import itertools
import json
import lzma
import math
import random
import re

import fsspec
import pytest

import pretrain
from pretrain import distributed
from pretrain.build import batches
from pretrain.checkpoints.format import Checkpoint
from pretrain.config.phases import phases_of
from pretrain.data.files import LocalFile
from pretrain.main import main
from pretrain.planning import host_time, samples
from tests.support.web import serving
from tests.support.workspace import SHAPE, WORDS, make_documents, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def planned(capsys):
    def plan(*flags):
        capsys.readouterr()
        assert main(["plan", *flags, "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return plan


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": None, "epochs": 2, "compress__width": 32, "compress__penalty": 1.0},
        {"steps": 30, "batch__sequences": None, "batch__tokens": 200, "batch__ramp": 20, "optimizer__name": "muon"},
        {"steps": None, "tokens": 2000, "objective__name": "electra", "model__name": "electra-tiny"},
    ],
)
def test_a_plan_foretells_the_run(workspace, planned, settings):
    settings |= {"model__overrides": SHAPE | {"hidden_size": 64, "intermediate_size": 512}, "batch__micro_tokens": 64}
    plan = planned(*workspace.flags(**settings))
    assert plan["data"] == "counted" and not (workspace.folder / "run").exists()
    result = workspace.train(**settings)
    assert plan["steps"] == pytest.approx(result.step, abs=1)
    assert plan["tokens"] == pytest.approx(result.tokens, rel=0.05)
    assert plan["epochs"] == pytest.approx(workspace.series(key="epoch")[-1], rel=0.1)
    saved = result.output / "checkpoints" / f"step-{result.step}"
    shapes = Checkpoint.open_verified(saved, distributed.join("cpu"), "it").shapes
    weights = [shape for name, shape in shapes.items() if name.startswith("weight/")]
    assert plan["parameters"] == sum(math.prod(shape) for shape in weights)
    stored = sum(file.stat().st_size for file in saved.glob("*.safetensors"))
    assert plan["checkpoint_bytes"] == pytest.approx(stored, rel=0.05)


def test_a_cluster_is_planned_without_data_tokenizer_or_gpu(tmp_path, planned, capsys):
    flags = ["--model.name=bert-large", f"--data.train={tmp_path}/absent", f"--tokenizer.name={tmp_path}/vocab.txt"]
    flags += [f"--data.cache={tmp_path}/cache", "--data.max_length=512", "--batch.sequences=32768", "--gpus=64"]
    plan = planned(*flags, "--steps=1000", "--gpu=H100")
    assert plan["parameters"] == 335_174_458  # BertForMaskedLM of bert-large-uncased
    assert (plan["data"], plan["tokens"], plan["epochs"]) == ("assumed", 1000 * 32768 * 512, None)
    assert plan["flops"] == pytest.approx(plan["tokens"] * (6 * 302e6 + 12 * 24 * 1024 * 512), rel=0.05)
    assert plan["seconds"] > plan["flops"] / (64 * 989e12 * 0.35)
    assert all(word in " ".join(plan["assumptions"]) for word in ("absent", "vocab.txt", "30,522", "35%", "data sheet"))
    state = [stage["state_bytes"] for stage in plan["stages"]]
    assert state == sorted(set(state), reverse=True) and len(state) == 4
    assert plan["stages"][0]["communication_bytes"] == pytest.approx(2 * 4 * plan["parameters"] * 63 / 64)
    best = plan["recommended"]
    assert best["deepspeed"] == "ds_configs/zero1.json" and best["memory_bytes"] < 80e9
    assert best["accumulation"] * best["micro_tokens"] == pytest.approx(32768 * 512 / 64, rel=0.01)

    assert main(["plan", *flags, "--gpu=v100"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("335,174,458", "given in epochs", "fp16", "--deepspeed ds_configs/zero"))
    assert not list(tmp_path.iterdir())


def test_a_model_that_no_machine_could_hold_is_not_allocated(tmp_path, planned):
    shape = {"hidden_size": 32768, "num_attention_heads": 256, "intermediate_size": 131072, "num_hidden_layers": 8}
    flags = ["--model.name=bert-base", f"--model.overrides={json.dumps(shape)}", "--batch.sequences=4096", "--gpu=a100"]
    plan = planned(*flags, "--gpus=64", "--steps=1")
    assert plan["parameters"] > 1e11 and [stage["fits"] for stage in plan["stages"]] == [False, False, False, True]
    assert plan["recommended"]["deepspeed"] == "ds_configs/zero3.json"
    assert planned(*flags, "--optimizer.name=adafactor")["recommended"] is None


def test_the_recommended_flags_give_the_recommended_layout_and_name_what_they_drop(workspace, planned):
    own = {"gradient_clipping": 0, "zero_optimization": {"stage": 2}}
    settings = {"deepspeed": own, "batch__micro_tokens": 32, "model__activation_checkpointing": True}
    flags = [*workspace.flags(**settings), "--gpu=a100", "--gpus=2"]
    plan = planned(*flags)
    best, followed = plan["recommended"], planned(*flags, *plan["recommended"]["flags"])
    assert all(plan[key] != best[key] == followed[key] for key in ("stage", "accumulation", "activation_checkpointing"))
    assert "gradient_clipping of 0, precision of fp32" in plan["assumptions"][-1]
    assert "lacks" not in followed["assumptions"][-1]


def test_a_plan_foretells_each_phase(workspace, planned, capsys):
    other = write_jsonl(workspace.folder / "other.jsonl", [text.upper() for text in make_documents(40, seed=1)])
    phases = [
        {"name": "main", "steps": 12},
        {"name": "long", "tokens": 1500, "data": {"max_length": 48}},
        {"name": "other", "epochs": 1, "data": {"train": str(other)}, "batch": {"sequences": 4}},
    ]
    settings = {"steps": None, "phases": phases, "tokenizer__name": None, "tokenizer__lowercase": True}
    settings |= {"tokenizer__vocab_size": 80}
    plan = planned(*workspace.flags(**settings))
    result, before = workspace.train(**settings), {"step": 0, "tokens": 0}
    for phase, last in zip(plan["phases"], {n["phase"]: n for n in workspace.lines()}.values(), strict=True):
        assert (phase["name"], phase["steps"]) == (last["phase"], pytest.approx(last["step"] - before["step"], abs=1))
        assert phase["tokens"] == pytest.approx(last["tokens"] - before["tokens"], rel=0.1)
        before = last
    assert (plan["steps"], plan["tokens"]) == pytest.approx((result.step, result.tokens), rel=0.05)
    assert plan["seconds"] == pytest.approx(sum(phase["seconds"] for phase in plan["phases"]))
    assert plan["parameters"] == sum(weight.numel() for weight in workspace.weights().values())
    newest, ended, being_written = 3, 2, 1
    assert plan["disk"]["output_bytes"] // plan["checkpoint_bytes"] == newest + ended + being_written
    assert main(["plan", *workspace.flags(**settings)]) == 0
    assert re.search(r"Phase +main +long +other\n.*\nsequence length +24 +48 +24\n", capsys.readouterr().out)


def test_text_that_phases_share_is_tokenized_once(workspace, planned):
    files = [str(write_jsonl(workspace.folder / f"{n}.jsonl", make_documents(100, seed=n))) for n in range(2)]

    def cache_bytes(*sources):
        phases = [{"steps": 1, "data": {"train": train}} for train in sources]
        return planned(*workspace.flags(steps=None, phases=phases), "--gpu=cpu")["disk"]["cache_bytes"]

    assert cache_bytes(files[:1], files[:1], files) == pytest.approx(cache_bytes(files), rel=0.1)


def test_the_recommended_flags_suit_every_phase(tmp_path, planned, capsys):
    phases = [{"name": "main", "steps": 9}, {"name": "long", "steps": 9, "data": {"max_length": 8192}}]
    shape = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 32768, "num_hidden_layers": 4}
    flags = ["--model.name=modernbert-tiny", f"--model.overrides={json.dumps(shape)}", f"--phases={json.dumps(phases)}"]
    flags += ["--gpu=t4", "--batch.sequences=2", f"--data.cache={tmp_path}"]
    plan = planned(*flags)
    assert [phase["fits"] for phase in plan["phases"]] == [True, False]
    assert (plan["fits"], plan["largest_phase"]) == (False, "long")
    followed = phases_of(pretrain.load_experiment(flags=[*flags[:3], *plan["recommended"]["flags"]]))
    assert [phase.experiment.model.activation_checkpointing for phase in followed] == [False, True]
    assert main(["plan", *flags, "--phases.main.data.max_length=1"]) == 2
    assert "Phase main: data.max_length is 1" in capsys.readouterr().err


def test_phases_that_training_would_refuse_are_not_planned(workspace, capsys):
    phases = [{"steps": 1}, {"name": "wide", "steps": 1, "model": {"overrides": {"intermediate_size": 32}}}]
    assert main(["plan", *workspace.flags(steps=None, phases=phases)]) == 2
    assert "Phase wide: the model's intermediate_size cannot change" in capsys.readouterr().err


def test_a_second_stage_is_planned_before_the_first_has_run(tmp_path, planned, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--start.checkpoint=runs/first", "--steps=100", "--gpu=a100", "--data.cache=cache"]
    assert main(["plan", *flags]) == 2 and "--model.name" in capsys.readouterr().err
    plan = planned(*flags, "--model.name=bert-tiny")
    assert plan["tokens"] == 100 * 32 * 128 and "runs/first" in plan["assumptions"][0]


def test_credentials_stay_out_of_the_json(workspace, planned):
    assert "hunter2" not in str(planned(*workspace.flags(data__train="memory://me:hunter2@absent/a.txt"), "--gpu=t4"))


def write_as(kind, folder, documents):
    path = folder / f"large.{kind}"
    if kind == "txt":
        path.write_text("\n\n".join(documents), encoding="utf-16")
    elif kind == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(documents)])
    elif kind == "parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.table({"text": documents}), path)
    elif kind == "json":
        path.write_text(json.dumps([{"text": text} for text in documents]))
    elif kind == "url":
        fsspec.filesystem("memory").pipe_file(f"/{folder.name}/a.jsonl", write_jsonl(path, documents).read_bytes())
        return f"memory://{folder.name}/a.jsonl"
    else:
        path.write_bytes(gzip.compress(write_jsonl(path, documents).read_bytes()))
    return str(path)


@pytest.mark.parametrize("kind", ["jsonl.gz", "txt", "csv", "parquet", "json", "url"])
def test_a_large_corpus_is_sampled_until_it_is_prepared(workspace, planned, monkeypatch, kind):
    monkeypatch.setattr(samples, "SAMPLE_CHARACTERS", 80_000)
    train = write_as(kind, workspace.folder, make_documents(5000))
    settings = {"data__train": train, "data__holdout": 0, "steps": None}
    sampled = planned(*workspace.flags(**settings), "--gpu=a100")
    assert sampled["data"] == "sampled" and not list(workspace.folder.glob("cache/*"))
    prepared = pretrain.prepare(workspace.experiment(**settings))
    counted = planned(*workspace.flags(**settings), "--gpu=a100")
    assert counted["data"] == "counted" and prepared.tokens < counted["tokens"] < 1.2 * prepared.tokens
    assert sampled["tokens"] == pytest.approx(counted["tokens"], rel=0.15)


def test_compressed_files_beside_plain_ones_count_by_their_text(workspace, planned, monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_CHARACTERS", 80_000)
    (folder := workspace.folder / "mixed").mkdir()
    documents = make_documents(8000)
    for number in range(15):
        write_jsonl(folder / f"{number:02}.jsonl", documents[number:2000:15])
    packed = write_jsonl(workspace.folder / "most.jsonl", documents[2000:]).read_bytes()
    (folder / "most.jsonl.xz").write_bytes(lzma.compress(packed))
    plan = planned(*workspace.flags(data__train=folder, data__max_length=512), "--gpu=a100")
    assert plan["data"] == "sampled"
    assert plan["tokens_per_epoch"] == pytest.approx(sum(len(text.split()) + 2 for text in documents), rel=0.1)


@pytest.mark.parametrize("objective", ["tagging", "regression"])
def test_so_is_a_large_labelled_file(workspace, planned, monkeypatch, objective):
    monkeypatch.setattr(samples, "SAMPLE_CHARACTERS", 40_000)
    texts = [text.split() for text in make_documents(3000)]
    if objective == "tagging":
        lines = ("".join(f"{word} {'B-X' if word[0] == 'b' else 'O'}\n" for word in words) for words in texts)
        (train := workspace.folder / "train.conll").write_text("\n".join(lines))
    else:
        records = [{"text": " ".join(words), "label": len(words) / 7} for words in texts]
        (train := workspace.folder / "train.json").write_text(json.dumps(records))
    settings = {"data__train": train, "objective__name": objective, "data__holdout": 0, "steps": None}
    sampled = planned(*workspace.flags(**settings), "--gpu=a100")
    pretrain.prepare(workspace.experiment(**settings))
    counted = planned(*workspace.flags(**settings), "--gpu=a100")
    assert (sampled["data"], counted["data"]) == ("sampled", "counted"), sampled["assumptions"]
    assert sampled["tokens"] == pytest.approx(counted["tokens"], rel=0.15)


@functools.cache
def remote_corpus(kind, count):
    """About 24 MB of text, sorted by its label. Gives the files, and their tokens with [CLS] and [SEP]."""
    rng = random.Random(0)
    rows = [" ".join(rng.choices(WORDS, k=rng.randint(60, 240))) for _ in range(4000)] * 10
    files = {}
    for number in range(count):
        texts = rows[number::count]
        labels = [int(2 * row >= len(texts)) for row in range(len(texts))]
        if kind == "parquet":
            arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
            table = arrow.table({"text": texts, "label": labels})
            parquet.write_table(table, file := io.BytesIO(), use_dictionary=False)
            content = file.getvalue()
        elif kind == "jsonl.gz":
            content = gzip.compress("".join(f'{{"text": "{text}"}}\n' for text in texts).encode(), 1)
        elif kind == "csv":
            content = ("text,label\n" + "".join(map("{},{}\n".format, texts, labels))).encode()
        else:
            content = "\n".join(texts).encode()
        files[f"part-{number}.{kind}"] = content
    return files, sum(text.count(" ") + 3 for text in rows)


@pytest.fixture
def plan_remote(workspace, planned, monkeypatch):
    """Gives the plan, and the fraction of the corpus that the server sent."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(samples, "SAMPLE_CHARACTERS", 200_000)

    def plan(files, offers=ALL, pattern="part-*", **settings):
        with serving(files, offers) as web:
            settings = {"data__train": f"{web.url}/{pattern}", "data__max_length": 256, "data__holdout": 0} | settings
            found = planned(*workspace.flags(**settings), "--gpu=a100")
        assert found["host_seconds_per_step"] > 0 and not list(workspace.folder.glob("cache/downloads/*"))
        return found, sum(web.sent) / sum(map(len, files.values()))

    return plan


ALL = ("size", "version", "ranges")


@pytest.mark.parametrize(
    ("kind", "count", "offers", "settings"),
    [
        *((kind, count, ALL, {}) for kind in ("txt", "jsonl.gz", "parquet") for count in (1, 40)),
        ("txt", 1, ("size", "version"), {}),
        ("jsonl.gz", 1, ("size",), {}),
        ("parquet", 40, ("size",), {}),
        ("parquet", 1, ("size", "ranges"), {"tokenizer__name": None, "tokenizer__vocab_size": 500}),
        ("parquet", 1, ALL, {"objective__name": "cls"}),
        ("csv", 1, ALL, {"objective__name": "cls"}),
    ],
    ids=str,
)
def test_a_remote_corpus_is_sampled_and_not_downloaded(plan_remote, kind, count, offers, settings):
    files, tokens = remote_corpus(kind, count)
    plan, sent = plan_remote(files, offers, "part-*" if count > 1 else f"part-0.{kind}", **settings)
    assert plan["data"] == "sampled", plan["assumptions"]
    assert sent < 0.3 and plan["tokens_per_epoch"] == pytest.approx(tokens, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "offers", "basis", "words"),
    [
        ("txt", (), "sampled", "its server does not give it"),
        ("parquet", (), "assumed", "does not give its size"),
        ("parquet", ("size", "version"), "assumed", "cannot send a part of a file"),
    ],
)
def test_a_server_that_offers_too_little_is_named_and_not_drained(plan_remote, kind, offers, basis, words):
    plan, sent = plan_remote(remote_corpus(kind, 1)[0], offers, f"part-0.{kind}")
    assert (plan["data"], plan["tokens_per_epoch"]) == (basis, None) and sent < 0.3
    assert words in " ".join(plan["assumptions"])


def test_a_sample_of_sentence_pairs_has_no_note_on_classes(workspace, planned, monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_CHARACTERS", 20_000)
    write_jsonl(workspace.corpus, make_documents(1000))
    plan = planned(*workspace.flags(objective__name="bert"), "--gpu=a100")
    assert plan["data"] == "sampled" and "classes" not in " ".join(plan["assumptions"])


def test_a_small_file_of_unknown_size_is_counted(workspace, planned, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving({"a.jsonl": workspace.corpus.read_bytes()}, ()) as web:
        plan = planned(*workspace.flags(data__train=f"{web.url}/a.jsonl"), "--gpu=t4")
    assert plan["tokens_per_epoch"] == planned(*workspace.flags(), "--gpu=t4")["tokens_per_epoch"]


def test_of_a_store_at_a_url_only_the_tokenizer_is_fetched(workspace, planned):
    (store,) = pretrain.prepare(workspace.experiment()).stores
    flags = workspace.flags(data__train=f"file://{store}", tokenizer__name=None)
    plan = planned(*flags, "--gpu=t4")
    fetched = [path.suffix for path in workspace.folder.glob("cache/downloads/*/*/*")]
    assert plan["data"] == "assumed" and ".json" in fetched and ".shard" not in fetched
    assert plan["parameters"] == planned(*workspace.flags(), "--gpu=t4")["parameters"]


def test_a_local_store_is_counted_without_checking_its_tokens(workspace, planned, monkeypatch):
    (store,) = pretrain.prepare(workspace.experiment()).stores
    expected = planned(*workspace.flags(), "--gpu=t4")["tokens_per_epoch"]
    hashed, real = [], LocalFile.read_digest
    monkeypatch.setattr(LocalFile, "read_digest", lambda file: hashed.append(file.path.suffix) or real(file))
    plan = planned(*workspace.flags(data__train=store, data__cache=workspace.folder / "new"), "--gpu=t4")
    assert (plan["data"], plan["tokens_per_epoch"]) == ("counted", expected) and ".shard" not in hashed


@pytest.fixture
def built(monkeypatch):
    """The micro-batches that are built, on a clock by which each step takes a second."""
    sizes, real = [], batches.BatchSplitter.pack

    def pack(*arguments):
        sizes.append(len((batch := real(*arguments)).input_ids.flatten()))
        return batch

    clock = functools.partial(next, itertools.count())
    monkeypatch.setattr(batches.BatchSplitter, "pack", pack)
    monkeypatch.setattr(host_time, "measure_host_seconds", functools.partial(batches.measure_host_seconds, clock=clock))
    return sizes


@pytest.mark.parametrize("objective", ["mlm", "bert", "cls", "tagging", "regression", "mt"])
def test_without_data_the_host_builds_a_ranks_share_of_full_sequences(workspace, planned, built, objective):
    settings = {"data__train": "absent", "objective__name": objective, "batch__sequences": 640}
    settings |= {"model__name": "bart-tiny", "model__overrides": {}} if objective == "mt" else {}
    plan = planned(*workspace.flags(**settings), "--gpu=a100", "--gpus=64")
    assert (plan["host_seconds_per_step"], plan["limited_by"]) == (1, "host"), plan["assumptions"]
    assert sum(built) == pytest.approx(4 * 10 * 24, rel=0.15)


def test_a_huge_step_is_built_in_part_and_the_limit_is_named(workspace, planned, built, monkeypatch, capsys):
    monkeypatch.setattr(host_time, "_MOST_OWN_TOKENS", 1000)
    flags = [*workspace.flags(batch__sequences=None, batch__tokens=20_000), "--gpu=a100", "--gpus=2"]
    assert planned(*flags)["host_seconds_per_step"] == pytest.approx(10)
    assert sum(built) == pytest.approx(4 * 1000, rel=0.05)
    for share, is_limit in [(0.35, True), (1e-9, False)]:
        assert main(["plan", *flags, f"--peak_share={share}"]) == 0
        printed = capsys.readouterr().out
        assert "10 s a step to build" in printed and ("The host is the limit" in printed) == is_limit


def test_a_mixture_of_a_store_and_text_with_a_vocabulary_to_learn(workspace, planned, monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_CHARACTERS", 40_000)
    (store,) = pretrain.prepare(workspace.experiment()).stores
    large = str(write_jsonl(workspace.folder / "large.jsonl", make_documents(1000)))
    settings = {"data__train": [store, large], "data__weights": [1, 3], "steps": None, "data__holdout": 0}
    sampled = planned(*workspace.flags(**settings))
    learnt = planned(*workspace.flags(data__train=large, tokenizer__name=None, tokenizer__vocab_size=5000))
    assert learnt["data"] == sampled["data"] == "sampled" and "5,000 pieces" in " ".join(learnt["assumptions"])
    pretrain.prepare(workspace.experiment(**settings))
    assert sampled["steps"] == pytest.approx(planned(*workspace.flags(**settings))["steps"], rel=0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu=h1000"], "h100"),
        (["--gpus=0", "--gpu=t4"], "--gpus is 0"),
        (["--gpus=8"], "Name one with --gpu"),
        (["--peak_share=35"], "--peak_share is 35"),
        (["--optimizer.name=adafactor", "--deepspeed=zero2"], "whole matrices"),
        (["--data.max_length=4096"], "positions"),
    ],
)
def test_mistakes_are_named(workspace, capsys, flags, message):
    assert main(["plan", *workspace.flags(), *flags]) == 2
    assert message in capsys.readouterr().err


def test_large_files_of_questions_and_of_label_sets_are_sampled_unless_records_are_drawn(
    workspace, planned, monkeypatch
):
    monkeypatch.setattr(samples, "SAMPLE_CHARACTERS", 2000)
    monkeypatch.setattr(host_time, "_MADE_UP_WORDS", 100)
    texts = [" ".join(WORDS[number % 50 : number % 50 + 9]) for number in range(300)]
    asked = [{"question": "ban", "answers": [{"answer_start": 0, "text": text[:3]}]} for text in texts]
    paragraphs = [{"context": text, "qas": [one]} for text, one in zip(texts, asked, strict=True)]
    files = {
        "qa": {"data": [{"title": "a", "paragraphs": [one]} for one in paragraphs]},
        "multilabel": [{"text": text, "label": WORDS[: number % 3]} for number, text in enumerate(texts)],
    }
    for name, content in files.items():
        (path := workspace.folder / f"{name}.json").write_text(json.dumps(content))
        flags = workspace.flags(objective__name=name, data__train=path)
        sampled, assumed = planned(*flags), planned(*flags, "--data.train=absent")
        assert (sampled["data"], assumed["data"]) == ("sampled", "assumed"), sampled["assumptions"]
        assert sampled["host_seconds_per_step"] and assumed["host_seconds_per_step"], assumed["assumptions"]
    drawn = planned(*flags, "--data.max_examples=24", "--steps=null", "--epochs=1")
    assert (drawn["data"], drawn["steps"]) == ("counted", 24 / 8)
