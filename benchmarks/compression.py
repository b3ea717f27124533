"""Three ways to a model of half the width, at equal steps: compression, pruning by magnitude, random weights.

    python -m benchmarks.compression FOLDER           # trains what FOLDER lacks, and times the results
    python -m benchmarks.compression FOLDER --speed   # only times the models that are there

The wide model is all-MiniLM-L6-v2, after a short run that gives it a masked-LM head.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import pretrain
from benchmarks.common import MINI_LM, books, describe_machine
from pretrain.compress.layout import Layout
from pretrain.compress.merging import merge
from pretrain.compress.modules import add_compactors
from pretrain.compress.ranking import magnitudes, weakest
from pretrain.engine.hardware import fastest_dtype
from pretrain.models.exporting import write_model
from pretrain.storage.atomic import atomic

WIDTH, LENGTH, STEPS = 192, 64, 200
LEARNING_RATES = {"compressed": [3e-4], "cut": [2e-4, 5e-4, 1e-3], "random": [1e-3, 2e-3]}


def train(output: Path, model: object, lr: float, **settings: Any) -> None:
    """A run that has already finished is not repeated."""
    # The seed differs from that of the wide model's run, so that the examples differ from those it saw.
    usual = {"seed": 2, "steps": STEPS, "batch.sequences": 16, "log_every": 10, "checkpoint.every": 0}
    given = {"output": output, "model.name": model, "optimizer.lr": lr, "data.train": books()}
    flags = usual | given | {"data.max_length": LENGTH} | settings
    pretrain.train(pretrain.load_experiment(flags=[f"--{key}={value}" for key, value in flags.items()]))


@torch.no_grad()
def cut_by_magnitude(wide: Path, destination: Path) -> None:
    """Keeps the channels whose weights are largest. With identity compactors, merging only slices the weights."""
    model = transformers.AutoModelForMaskedLM.from_pretrained(wide)
    layout = Layout(model.config, WIDTH, "dim")
    groups = {name: layout.group(name) for name in add_compactors(model, layout)}
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    found = magnitudes(layout, weights, {name: torch.ones(group.size) for name, group in groups.items()})
    gates = {name: (~weakest(found[name], group, group.size - group.target)).float() for name, group in groups.items()}
    with atomic(destination) as draft:
        draft.mkdir()
        write_model(
            draft, type(model), *merge(layout, weights, gates), transformers.AutoTokenizer.from_pretrained(wide)
        )


def train_all(folder: Path, methods: list[str]) -> None:
    train(folder / "wide", MINI_LM, 5e-4, seed=1, steps=400, **{"batch.sequences": 32, "objective.name": "mlm"})
    wide, cut = folder / "wide" / "model", folder / "untrained-cut"
    if not cut.exists():
        cut_by_magnitude(wide, cut)
    starts: dict[str, tuple[Path, dict[str, Any]]] = {
        "compressed": (wide, {"compress.width": WIDTH}),
        "cut": (cut, {}),
        "random": (cut / "config.json", {"tokenizer.name": wide}),
    }
    for method in methods:
        for lr in LEARNING_RATES[method]:
            train(folder / f"{method}-{lr:g}", starts[method][0], lr, **starts[method][1])


@torch.inference_mode()
def speeds(models: list[Any], repeats: int = 9) -> list[float]:
    """The inference throughput of stock encoders. They take turns, so that a busy machine slows them all alike."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    encoders = [model.base_model.to(device, fastest_dtype(device)) for model in models]
    ids = torch.randint(1000, 30000, (32, LENGTH), generator=torch.Generator().manual_seed(0)).to(device)
    seconds: list[list[float]] = [[] for _ in models]
    for _ in range(1 + repeats):
        for encoder, times in zip(encoders, seconds, strict=True):
            started = time.perf_counter()
            encoder(ids).last_hidden_state[0, 0, 0].item()
            times.append(time.perf_counter() - started)
    return [ids.numel() / statistics.median(times[1:]) for times in seconds]


def report(folder: Path) -> None:
    runs = [folder / "wide", *sorted(run for method in LEARNING_RATES for run in folder.glob(f"{method}-*"))]
    runs = [run for run in runs if (run / "model").is_dir()]
    models = [transformers.AutoModelForMaskedLM.from_pretrained(run / "model") for run in runs]
    print(describe_machine())
    print("| Run | Validation loss | Parameters | In the layers | Inference, tokens/s |\n" + "| --- " * 5 + "|")
    for run, model, speed in zip(runs, models, speeds(models), strict=True):
        loss = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
        sizes = [sum(p.numel() for p in part.parameters()) / 1e6 for part in (model, model.base_model.encoder)]
        print(f"| {run.name} | {loss:.3f} | {sizes[0]:.1f}M | {sizes[1]:.1f}M | {speed:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="The folder for the runs.")
    parser.add_argument("--speed", action="store_true", help="Train nothing.")
    parser.add_argument("--methods", nargs="+", choices=list(LEARNING_RATES), default=list(LEARNING_RATES))
    arguments = parser.parse_args()
    if not arguments.speed:
        train_all(arguments.folder, arguments.methods)
    report(arguments.folder)


if __name__ == "__main__":
    main()
