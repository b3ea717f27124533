"""Adapting all-MiniLM-L6-v2 to BANKING77, with pretrain and with the trainer of sentence-transformers.

    python -m benchmarks.embeddings FOLDER            # the speed and the quality of each trainer
    python -m benchmarks.embeddings FOLDER --memory   # the peak memory of one step, by batch size

A pair is two training queries with the same intent. A test query must retrieve one of its intent, among ten of each.
"""

import argparse
import json
import random
import resource
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers

import pretrain
from benchmarks.common import MINI_LM, books, describe_machine, in_fresh_process

BATCH, LEARNING_RATE, LENGTH, DOCUMENTS_PER_INTENT = 128, 1e-4, 128, 10
MICRO_TOKENS = 2048
UNTIMED_STEPS = 2
TRAINERS = ("pretrain", "plain", "cached")


def write_records(path: Path, records: Iterable[Mapping[str, str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_inputs(folder: Path, pairs: int) -> None:
    """The documents of the test are in no pair."""
    train, test = (
        [json.loads(line) for line in (books().parent / f"labelled/banking77_{split}.jsonl").read_text().splitlines()]
        for split in ("train", "test")
    )
    rng, texts, documents = random.Random(0), defaultdict(list), dict[str, list[str]]()
    for record in rng.sample(train, len(train)):
        texts[record["label"]].append(record["text"])
    for intent, own in texts.items():
        documents[intent], texts[intent] = own[:DOCUMENTS_PER_INTENT], own[DOCUMENTS_PER_INTENT:]
    drawn = (rng.sample(own, 2) for own in rng.choices(list(texts.values()), k=pairs))
    write_records(folder / "pairs.jsonl", ({"query": query, "positive": positive} for query, positive in drawn))

    corpus = ({"_id": f"{intent}{n}", "text": text} for intent, own in documents.items() for n, text in enumerate(own))
    write_records(folder / "test/corpus.jsonl", corpus)
    write_records(folder / "test/queries.jsonl", ({"_id": str(n), "text": one["text"]} for n, one in enumerate(test)))
    relevant = (
        {"query-id": str(number), "corpus-id": f"{one['label']}{n}", "score": "1"}
        for number, one in enumerate(test)
        for n in range(DOCUMENTS_PER_INTENT)
    )
    write_records(folder / "test/qrels/test.jsonl", relevant)


class Clock(pretrain.Callback, transformers.TrainerCallback):
    """Notes when each step ends, in either trainer."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_log(self, *_: Any, **details: Any) -> None:
        if not details:  # Trainer has a hook of this name too
            self.ends.append(time.perf_counter())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def train_with_pretrain(folder: Path, seed: int, batch: int, clock: Clock, *more: str) -> None:
    settings = {
        "output": folder / "run",
        "model.name": MINI_LM,
        "objective.name": "contrastive",
        "data.train": folder / "pairs.jsonl",
        "data.max_length": LENGTH,
        "data.holdout": 0,
        "batch.sequences": batch,
        "optimizer.lr": LEARNING_RATE,
        "optimizer.weight_decay": 0,
        "schedule.name": "linear",
        "schedule.warmup": 0,
        "checkpoint.every": 0,
        "log_every": 1,
        "seed": seed,
    }
    flags = [*(f"--{key}={value}" for key, value in settings.items()), *more]
    pretrain.train(pretrain.load_experiment(flags=flags), callbacks=[clock])


def train_with_theirs(folder: Path, seed: int, is_cached: bool, clock: Clock) -> None:
    import datasets
    import sentence_transformers
    import torch
    from sentence_transformers.sentence_transformer import losses

    from pretrain.engine.hardware import fastest_dtype

    model: Any = sentence_transformers.SentenceTransformer(MINI_LM)
    model.max_seq_length = LENGTH
    arguments = sentence_transformers.SentenceTransformerTrainingArguments(
        output_dir=str(folder / "run"),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        learning_rate=LEARNING_RATE,
        bf16=fastest_dtype(model.device) == torch.bfloat16,
        use_cpu=model.device.type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=seed,
    )
    pairs = datasets.Dataset.from_list(list(map(json.loads, (folder / "pairs.jsonl").read_text().splitlines())))
    loss = (losses.CachedMultipleNegativesRankingLoss if is_cached else losses.MultipleNegativesRankingLoss)(model)
    sentence_transformers.SentenceTransformerTrainer(model, arguments, pairs, loss=loss, callbacks=[clock]).train()
    model.save(str(folder / "run/model"), create_model_card=False)


def scores_of(model: str | Path, folder: Path) -> dict[str, float]:
    return pretrain.evaluate(model, retrieval=folder / "test")["retrieval"]


def work(folder: Path, trainer: str, seed: int, batch: int | None) -> dict[str, float]:
    shutil.rmtree(folder / "run", ignore_errors=True)
    clock = Clock()
    if batch:
        train_with_pretrain(folder, seed, batch, clock, "--steps=1", f"--batch.micro_tokens={MICRO_TOKENS}")
        return {"megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    if trainer == "pretrain":
        train_with_pretrain(folder, seed, BATCH, clock, "--epochs=1")
    else:
        train_with_theirs(folder, seed, trainer == "cached", clock)
    ends = clock.ends[UNTIMED_STEPS - 1 :]
    return {"pairs_per_second": BATCH * (len(ends) - 1) / (ends[-1] - ends[0])} | scores_of(
        folder / "run/model", folder
    )


def compare_trainers(folder: Path, rounds: int) -> None:
    runs: dict[str, list[dict[str, float]]] = {trainer: [] for trainer in TRAINERS}
    for seed in range(rounds):
        for trainer, own in runs.items():
            own.append(in_fresh_process(__spec__.name, [str(folder), f"--worker={trainer}", f"--seed={seed}"]))
            print(trainer, own[-1], flush=True)
    before = scores_of(MINI_LM, folder)
    print("\n| Trainer | Pairs/s | pretrain is faster by | Top-1 accuracy, % | nDCG@10, % |\n" + "| --- " * 5 + "|")
    print(f"| none | | | {100 * before['accuracy_at_1']:.1f} | {100 * before['ndcg_at_10']:.1f} |")
    for trainer, own in runs.items():
        speeds, ours = ([run["pairs_per_second"] for run in one] for one in (own, runs["pretrain"]))
        ratio = statistics.median(mine / theirs for mine, theirs in zip(ours, speeds, strict=True))
        scores = ([100 * run[metric] for run in own] for metric in ("accuracy_at_1", "ndcg_at_10"))
        cells = [
            f"{statistics.mean(one):.1f}" + (f" ± {statistics.stdev(one):.1f}" if one[1:] else "") for one in scores
        ]
        print(f"| {trainer} | {statistics.median(speeds):.0f} | {ratio:.1f} | {' | '.join(cells)} |")


def compare_memory(folder: Path, batches: Iterable[int]) -> None:
    print("| Pairs in the batch | Peak memory, MB |\n| --- | --- |")
    for batch in batches:
        found = in_fresh_process(__spec__.name, [str(folder), "--worker=pretrain", f"--batch={batch}"])
        print(f"| {batch:,} | {found['megabytes']:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--worker", choices=TRAINERS, help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, default=0, help=argparse.SUPPRESS)
    parser.add_argument("--batch", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(work(options.folder, options.worker, options.seed, options.batch)))
        return
    print(describe_machine())
    batches = (BATCH, 16384)
    write_inputs(options.folder, max(batches) if options.memory else BATCH * options.steps)
    if options.memory:
        compare_memory(options.folder, batches)
    else:
        compare_trainers(options.folder, options.rounds)


if __name__ == "__main__":
    main()
