"""`pretrain evaluate` on SQuAD 1.1's dev set: against a published figure, and against stock transformers on a sample.

python -m benchmarks.squad
python -m benchmarks.squad --precision bf16 --questions 100 --sample 100
"""

import argparse
import json
import lzma
import math
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

import pretrain
from benchmarks.common import books, describe_machine
from benchmarks.stock_answers import stock_answers
from pretrain.objectives.answer_metrics import answer_metrics

MODEL, PUBLISHED_F1 = "distilbert/distilbert-base-cased-distilled-squad", 87.1
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Row = dict[str, Any]


def rows_of(files: Sequence[Path]) -> list[Row]:
    articles = [article for file in files for article in json.loads(lzma.decompress(file.read_bytes()))["data"]]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    return [row | {"context": paragraph["context"]} for paragraph in paragraphs for row in paragraph["qas"]]


def written(rows: Sequence[Row], file: Path) -> list[Path]:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [file]


def evaluated(files: Sequence[Path], precision: str, scratch: Path) -> tuple[dict[str, Any], float]:
    """The metrics, and the seconds from the raw files to them."""
    experiment = pretrain.Experiment()
    experiment.data.eval, experiment.data.cache = list(map(str, files)), str(scratch / "cache")
    experiment.deepspeed = "zero0_fp32" if precision == "fp32" else {precision: {"enabled": True}}
    began = time.perf_counter()
    return pretrain.evaluate(MODEL, experiment), time.perf_counter() - began


def compare(rows: Sequence[Row], precision: str, scratch: Path) -> None:
    began, device = time.perf_counter(), "cuda" if torch.cuda.is_available() else "cpu"
    answers = stock_answers(MODEL, rows, dtype=DTYPES[precision], device=device)
    seconds = time.perf_counter() - began
    theirs = answer_metrics([[one["text"] for one in row["answers"]] for row in rows], answers)
    # With the stock answers as the gold ones, an exact match is the same answer.
    copies = [
        row | {"answers": [{"text": text, "answer_start": row["context"].index(text)}]}
        for row, text in zip(rows, answers, strict=True)
    ]
    ours, our_seconds = evaluated(written(copies, scratch / "sample.jsonl"), precision, scratch)
    same = round(ours["exact_match"] * len(rows))
    print(f"On {len(rows):,} questions, {same:,} answers equal the stock ones, whose F1 is {100 * theirs['f1']:.2f}.")
    print(f"With loading the model, pretrain took {our_seconds:.1f} s, and stock transformers {seconds:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--questions", type=int, help="Score a random sample of this size. Default: all.")
    parser.add_argument("--sample", type=int, default=500, help="Questions to compare with stock transformers.")
    options = parser.parse_args()
    files = sorted((books().with_name("tasks") / "squad").glob("dev-v1.1-*.json.xz"))
    if not files:
        parser.error("PRETRAIN_SHARED must name the folder that has data/tasks/squad.")
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])  # so that no download is timed
    rows = rows_of(files)
    random.Random(0).shuffle(rows)
    print(f"{describe_machine()}; {options.precision}")
    with tempfile.TemporaryDirectory() as folder:
        scratch, scored = Path(folder), rows[: options.questions]
        files = written(scored, scratch / "part.jsonl") if options.questions else files
        metrics, seconds = evaluated(files, options.precision, scratch)
        f1, exact = metrics["f1"], metrics["exact_match"]
        error = math.sqrt(f1 * (1 - f1) / len(scored))  # the most that scores from 0 to 1 can give
        print(f"{len(scored):,} of {len(rows):,} questions in {seconds:.1f} s: exact match {100 * exact:.2f},", end=" ")
        print(f"F1 {100 * f1:.2f} with a standard error of at most {100 * error:.2f}. Published F1: {PUBLISHED_F1}.")
        if options.sample:
            compare(rows[: options.sample], options.precision, scratch)


if __name__ == "__main__":
    main()
