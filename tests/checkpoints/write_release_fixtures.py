"""Write the runs of `release_492b465/` with that release. They are a record, so never write them again.

    PYTHONPATH=CHECKOUT_OF_492b465 python write_release_fixtures.py DESTINATION

For a later release, adapt a copy of this script and add another folder.
"""

import contextlib
import io
import json
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import yaml
from safetensors.torch import load_file

import pretrain
from pretrain.main import main

# A run's config.yaml holds absolute paths. The tests replace this prefix with that of their copy.
FOLDER = Path("/tmp/pretrain-fixtures")
WORDS = [a + b + "n" for a in "bdkl" for b in "aeiou"]
SHAPE = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
SHAPE |= {"max_position_embeddings": 16, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DATA = {"train": ["a.jsonl"], "max_length": 16, "holdout": 0.1, "cache": "cache"}
COMMON = {"data": DATA, "batch": {"sequences": 8}, "optimizer": {"lr": 0.03}, "steps": 8, "log_every": 1}
COMMON |= {"eval_every": 4, "checkpoint": {"keep": 1}, "deepspeed": "zero0_fp32", "device": "cpu"}
EXPERIMENTS = {
    "finished": {"model": {"name": "bert-tiny", "overrides": SHAPE}, "tokenizer": {"name": "vocab.txt"}},
    "stopped": {
        "model": {"name": "electra-tiny", "overrides": SHAPE | {"embedding_size": 8}},
        "tokenizer": {"name": "vocab.txt"},
        "data": DATA | {"train": ["a.jsonl", "b.jsonl"], "weights": [2, 1]},
        "objective": {"name": "electra", "disentangled": True, "generator_size": 0.5, "short_seq_prob": 0.1},
    },
    "compressed": {
        "model": {"name": "finished/model"},
        "compress": {"width": 4, "every": 1 / 32, "penalty": 1 / 12},
    },
    "finetuned": {"data": DATA | {"train": ["labelled.jsonl"], "holdout": 0.25}},
}
# The release ignored the keys of other objectives. They are flags, so that the experiment files stay valid.
IGNORED = ["--objective.rtd_weight=7", "--objective.disentangled=true"]


class StopAfter(pretrain.Callback):
    def __init__(self, step):
        self.step, self.seen = step, 0

    def on_log(self, metrics):
        self.seen = metrics["step"]

    def should_stop(self):
        return self.seen >= self.step


def write_inputs():
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(WORDS, [1 / n for n in range(1, 21)], k=rng.randint(3, 12)))

    labelled = [{"text": one, "label": "yes" if "ben" in one else "no"} for one in (text() for _ in range(32))]
    for name, rows in {"a": [{"text": text()} for _ in range(30)], "b": [{"text": text()} for _ in range(20)]}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("labelled.jsonl").write_text("".join(json.dumps(row) + "\n" for row in labelled))
    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]) + "\n")
    for name, settings in EXPERIMENTS.items():
        experiment = json.loads(json.dumps({"output": name} | COMMON | settings))  # without YAML's anchors
        Path(f"{name}.yaml").write_text(yaml.safe_dump(experiment, sort_keys=False, default_flow_style=None))


def train(name, flags=(), stop_after=None):
    callbacks = [StopAfter(stop_after)] if stop_after else []
    pretrain.train(pretrain.load_experiment(f"{name}.yaml", flags=flags), callbacks)


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main([*words, "--json"])
    assert status in (0, 75), words
    return json.loads(output.getvalue() or "null")


def finetune():
    return printed("finetune", "finished", "--config=finetuned.yaml", "--seeds=2", *IGNORED)


def stop_second_seed(experiment):
    return pretrain.train(experiment, [StopAfter(3)] if experiment.seed == 2 else [])


def write_runs():
    train("finished")
    train("stopped", stop_after=2)
    train("stopped", stop_after=5)
    train("compressed", IGNORED, stop_after=3)
    with mock.patch("pretrain.tools.finetune.train", stop_second_seed):
        finetune()
    for run in ("finished", "finetuned/seed-1"):  # so that run.json alone holds their state
        shutil.rmtree(f"{run}/checkpoints")


def what_the_release_gives():
    expected = {"report": printed("report", "finished", "stopped", "compressed", "finetuned/seed-1")}
    expected["evaluate"] = {name: printed("evaluate", name) for name in ("finished", "stopped", "finetuned/seed-1")}
    expected["convert"] = {}
    for name in ("finished", "stopped"):
        printed("convert", name, f"converted-{name}")
        weights = load_file(f"converted-{name}/model.safetensors")
        expected["convert"][name] = {key: tensor.double().abs().sum().item() for key, tensor in weights.items()}
    train("stopped")
    train("compressed", IGNORED)
    expected["finetune"] = finetune()
    expected["losses"], expected["final_state"] = {}, {}
    for run in ("stopped", "compressed", "finetuned/seed-2"):
        lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        expected["losses"][run] = [line["loss"] for line in lines if "loss" in line]
        state = json.loads(Path(run, "run.json").read_text())["finished"]
        expected["final_state"][run] = {key: value for key, value in state.items() if key != "identity"}
    for run in expected["report"]["runs"]:
        del run["output"], run["starts"]
    return expected


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    FOLDER.mkdir()
    with contextlib.chdir(FOLDER):
        write_inputs()
        write_runs()
        left_out = shutil.ignore_patterns("cache", "tensorboard", "train.log", ".*")
        shutil.copytree(FOLDER, destination, ignore=left_out)
        (destination / "expected.json").write_text(json.dumps(what_the_release_gives(), indent=1) + "\n")
    shutil.rmtree(FOLDER)
