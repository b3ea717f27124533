"""The time that `pretrain plan --budget` promises, against that of the run it proposes. Use a quiet machine.

python -m benchmarks.budget [--budgets "2 minutes" "10 minutes"] [--corpus FOLDER...] [--KEY VALUE]...
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import books, describe_machine, in_fresh_process

COLUMNS = ["budget, s", "parameters", "steps", "planning, s", "promised, s", "real, s", "error", "of the budget"]
COLUMNS += ["tokens/s, promised", "real"]


def compare(budget: str, flags: Sequence[str], folder: Path) -> list[str]:
    """The cache starts empty, so the run also trains its tokenizer and tokenizes."""
    file, output, began = folder / "budget.yaml", folder / "run", time.monotonic()
    places = [f"--output={output}", f"--data.cache={folder / 'cache'}", f"--write={file}"]
    plan = in_fresh_process("pretrain", ["plan", *places, *flags, f"--budget={budget}", "--json"])
    planned = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "pretrain", "train", f"--config={file}"], stdout=subprocess.DEVNULL, check=True
    )
    real, promise = time.monotonic() - planned, plan["budget"]
    lines = (output / "metrics.jsonl").read_text().splitlines()
    first, *_, last = [line for line in map(json.loads, lines) if "tokens" in line]
    return [
        f"{promise['seconds']:,.0f}",
        f"{plan['parameters'] / 1e6:.1f}M",
        f"{plan['steps']:,}",
        f"{planned - began:,.0f}",
        f"{promise['planned_seconds']:,.0f}",
        f"{real:,.0f}",
        f"{promise['planned_seconds'] / real - 1:+.0%}",
        f"{real / promise['seconds']:.0%}",
        f"{promise['tokens_per_second']:,.0f}",
        f"{(last['tokens'] - first['tokens']) / (last['time'] - first['time']):,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--corpus", nargs="+", default=[str(books())])
    parser.add_argument("--budgets", nargs="+", default=["2 minutes", "10 minutes"])
    options, own_flags = parser.parse_known_args()
    print(describe_machine(), "", f"| {' | '.join(COLUMNS)} |", "| --- " * len(COLUMNS) + "|", sep="\n")
    for budget in options.budgets:
        with tempfile.TemporaryDirectory() as folder:
            row = compare(budget, [f"--data.train={json.dumps(options.corpus)}", *own_flags], Path(folder))
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
