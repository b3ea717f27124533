"""The memory that `pretrain plan` estimates, against the measured peak of the same run.

python -m benchmarks.planning [--models bert-mini bert-base] [--KEY VALUE]...
"""

import argparse
import json
import resource
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import TOKENIZER, books, describe_machine, in_fresh_process


def measure(flags: Sequence[str]) -> dict[str, int]:
    import torch

    import pretrain

    with tempfile.TemporaryDirectory() as output:
        pretrain.train(pretrain.load_experiment(flags=[*flags, f"--output={output}"]))
    on_gpu = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0
    return {"peak": on_gpu or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--corpus", type=Path, default=books())
    parser.add_argument("--models", nargs="+", default=["bert-mini", "bert-medium", "bert-base"])
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options, own_flags = parser.parse_known_args()
    if options.worker:
        print(json.dumps(measure(own_flags)))
        return
    flags = [f"--data.train={options.corpus}", f"--tokenizer.name={TOKENIZER}", "--batch.sequences=8"]
    flags += ["--steps=3", "--eval_every=0", *own_flags]
    in_fresh_process("pretrain", ["prepare", *flags, "--json"])  # so that tokenizing sets no peak
    print(describe_machine(), "", "| model | parameters | estimate, MiB | peak, MiB | error |", sep="\n")
    print("| --- | --- | --- | --- | --- |")
    for model in options.models:
        plan = in_fresh_process("pretrain", ["plan", *flags, f"--model.name={model}", "--json"])
        peak = in_fresh_process("benchmarks.planning", ["--worker", *flags, f"--model.name={model}"])["peak"]
        sizes = f"{plan['memory_bytes'] / 2**20:,.0f} | {peak / 2**20:,.0f}"
        error = plan["memory_bytes"] / peak - 1
        print(f"| {model} | {plan['parameters'] / 1e6:.0f}M | {sizes} | {error:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
