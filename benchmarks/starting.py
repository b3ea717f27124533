"""Seconds from the command to the first step, with the text already tokenized, and those of the imports alone."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import books, describe_machine
from benchmarks.workloads import load_tokenizer

IMPORTS = {
    "import torch, transformers, deepspeed": "",
    "and transformers' code for BERT": "; transformers.BertForMaskedLM",
}


def seconds_to_import(more: str) -> float:
    program = f"import time, torch, transformers, deepspeed{more}; print(time.time())"
    began = time.time()
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1]) - began


def seconds_to_first_step(model: str, folder: Path) -> float:
    with tempfile.TemporaryDirectory() as output:
        flags = [f"--output={output}", f"--model.name={model}", f"--tokenizer.name={folder / 'tokenizer'}"]
        flags += [f"--data.train={books()}", f"--data.cache={folder}", "--batch.sequences=1", "--steps=1"]
        began = time.time()
        subprocess.run([sys.executable, "-m", "pretrain", *flags, "--eval_every=0"], capture_output=True, check=True)
        line = json.loads(Path(output, "metrics.jsonl").read_text())
    return line["time"] - began - sum(line[f"{phase}_seconds"] for phase in ("forward", "backward", "optimizer"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["bert-mini", "bert-base"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    times: dict[str, list[float]] = {name: [] for name in (*IMPORTS, *options.models)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        load_tokenizer().save_pretrained(folder / "tokenizer")
        seconds_to_first_step("bert-tiny", folder)  # fills the cache
        for _ in range(options.repeats):
            for name, found in times.items():
                found.append(
                    seconds_to_import(IMPORTS[name]) if name in IMPORTS else seconds_to_first_step(name, folder)
                )
    print(describe_machine())
    for name, found in times.items():
        print(f"{name:<40}{statistics.median(found):5.1f} s ({min(found):.1f} to {max(found):.1f})")


if __name__ == "__main__":
    main()
