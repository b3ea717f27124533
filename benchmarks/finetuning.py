"""`pretrain finetune` against `transformers.Trainer`, on BANKING77.

python -m benchmarks.finetuning
"""

import argparse
import io
import json
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.common import MINI_LM, books, describe_machine, in_fresh_process

BATCH, MAX_LENGTH, WARMUP, WEIGHT_DECAY, EPSILON = 32, 64, 0.06, 0.01, 1e-6


def banking(split: str) -> Path:
    return books().with_name("labelled") / f"banking77_{split}.jsonl"


def with_pretrain(options: argparse.Namespace, scratch: str) -> list[float]:
    from pretrain.commands import finetune

    settings = {
        "output": tempfile.mkdtemp(dir=scratch),
        "data.train": banking("train"),
        "data.eval": banking("test"),
        "data.cache": f"{scratch}/cache",
        "data.max_length": MAX_LENGTH,
        "batch.sequences": BATCH,
        "optimizer.name": "adamw",
        "optimizer.lr": options.lr,
        "optimizer.eps": EPSILON,
        "optimizer.weight_decay": WEIGHT_DECAY,
        "schedule.warmup": WARMUP,
        "eval_every": 10**9,
        "log_every": 100,
        "seeds": options.seeds,
    } | ({"steps": options.steps} if options.steps else {"epochs": options.epochs})
    with redirect_stdout(io.StringIO()) as printed:
        finetune.run([options.model, "--json", *(f"--{key}={value}" for key, value in settings.items())])
    return [metrics["accuracy"] for metrics in json.loads(printed.getvalue())["seeds"].values()]


def with_trainer(options: argparse.Namespace, scratch: str) -> list[float]:
    """Trainer pads each batch to its longest text, uses the same precision, and saves no checkpoint."""
    import torch
    import transformers

    from pretrain.engine.hardware import fastest_dtype

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = {split: list(map(json.loads, banking(split).read_text().splitlines())) for split in ("train", "test")}
    classes = sorted({row["label"] for row in rows["train"]})
    encoded = {}
    for split, records in rows.items():
        ids = tokenizer([row["text"] for row in records], truncation=True, max_length=MAX_LENGTH)["input_ids"]
        encoded[split] = [
            {"input_ids": one, "labels": classes.index(row["label"])} for one, row in zip(ids, records, strict=True)
        ]
    dtype, accuracies = fastest_dtype(torch.device("cuda" if torch.cuda.is_available() else "cpu")), []
    for seed in range(1, options.seeds + 1):
        transformers.set_seed(seed)
        arguments = transformers.TrainingArguments(
            f"{scratch}/{seed}",
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            learning_rate=options.lr,
            adam_epsilon=EPSILON,
            weight_decay=WEIGHT_DECAY,
            warmup_steps=WARMUP,
            num_train_epochs=options.epochs,
            max_steps=options.steps or -1,
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            use_cpu=not torch.cuda.is_available(),
            seed=seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
            options.model, num_labels=len(classes)
        )
        trainer = transformers.Trainer(
            classifier, arguments, train_dataset=encoded["train"], processing_class=tokenizer
        )
        trainer.train()
        found = trainer.predict(encoded["test"])
        trainer.save_model()
        accuracies.append(float((found.predictions.argmax(-1) == found.label_ids).mean()))
    return accuracies


PROGRAMS = {"pretrain finetune": with_pretrain, "Trainer": with_trainer}


def work(options: argparse.Namespace) -> dict[str, Any]:
    """The clock runs from the raw files to the saved model and its score. Imports are left out on both sides."""
    from transformers import Trainer  # noqa: F401

    from pretrain import distributed
    from pretrain.engine.deepspeed_import import load_deepspeed

    if options.worker != "Trainer":
        load_deepspeed(distributed.join("auto").device)
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        accuracies = PROGRAMS[options.worker](options, scratch)
        return {"accuracies": accuracies, "seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MINI_LM, help="A folder or a hub id.")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--epochs", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, help="Instead of epochs, for a quick trial.")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(work(options)))
        return
    length = f"{options.steps} steps" if options.steps else f"{options.epochs:g} epochs"
    print(f"{describe_machine()}\n{options.model}: {length} of {BATCH} sequences, AdamW at {options.lr:g}\n")
    print("| | accuracy, % | by seed | seconds per seed |\n| --- | --- | --- | --- |")
    for name in PROGRAMS:
        found = in_fresh_process("benchmarks.finetuning", [*sys.argv[1:], "--worker", name])
        each = ", ".join(f"{100 * accuracy:.2f}" for accuracy in found["accuracies"])
        mean, seconds = 100 * statistics.mean(found["accuracies"]), found["seconds"] / options.seeds
        print(f"| {name} | {mean:.2f} | {each} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
