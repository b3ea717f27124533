"""Real tokens per second through the entire training loop: pretrain and the baselines, in turn, in fresh processes.

All get the same model, tokenizer, text, batch, dropout, mask rate, clipping and optimizer, at the machine's fastest
precision. The first steps warm up and are not timed.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from benchmarks.common import TOKENIZER, books, describe_machine, in_fresh_process
from benchmarks.workloads import LEARNING_RATE, MASK_RATE, WEIGHT_DECAY, WORKLOADS, Marks, Workload
from pretrain.engine.hardware import fastest_dtype
from pretrain.models.flops import flops_per_token

PHASES = ("data", "forward", "backward", "optimizer")
logged: list[Mapping[str, float]] = []


def run_pretrain(
    work: Workload,
    corpus: Path,
    dtype: torch.dtype,
    output: str,
    compiled: bool = False,
    after_step: Callable[[], None] = lambda: None,
) -> Marks:
    import pretrain

    class Clock(pretrain.Callback):
        def on_log(self, metrics: Mapping[str, float]) -> None:
            logged.append(metrics)
            after_step()

    text = Path(output, "text.jsonl")
    text.write_text("".join(json.dumps({"text": one}) + "\n" for one in work.texts(corpus)))
    experiment = pretrain.Experiment(output=f"{output}/run", steps=work.steps, log_every=1, eval_every=0)
    experiment.model.name, experiment.model.compile, experiment.tokenizer.name = work.model, compiled, work.tokenizer
    experiment.data.train, experiment.data.max_length, experiment.data.cache = str(text), work.length, f"{output}/cache"
    experiment.batch.sequences, experiment.objective.mask_rate = work.sequences, MASK_RATE
    experiment.optimizer.lr, experiment.optimizer.weight_decay = LEARNING_RATE, WEIGHT_DECAY
    experiment.deepspeed = "zero0_fp32" if dtype == torch.float32 else None
    experiment.checkpoint.background = False  # else its copy of the state would be the peak; the baselines save nothing
    logged.clear()
    pretrain.train(experiment, [Clock()])
    return [(line["time"], int(line["tokens"])) for line in logged[work.warm_steps - 1 :]]


CONTENDERS: dict[str, Any] = {
    "pretrain": run_pretrain,
    "pretrain-compiled": partial(run_pretrain, compiled=True),
    "trainer": peers.run_trainer,
    "trainer-tuned": partial(peers.run_trainer, tuned=True),
    "trainer-compiled": partial(peers.run_trainer, tuned=True, compiled=True),
    "plain-loop": peers.run_plain_loop,
}


def measure(name: str, work: Workload, corpus: Path, dtype: torch.dtype) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output:
        (began, before), *_, (ended, after) = CONTENDERS[name](work, corpus, dtype, output)
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    memory = torch.cuda.max_memory_allocated() if peers.DEVICE.type == "cuda" else on_host
    timed = logged[work.warm_steps :]
    phases = {phase: sum(line[f"{phase}_seconds"] for line in timed) / (ended - began) for phase in PHASES}
    return {"speed": (after - before) / (ended - began), "memory": memory / 2**30, "peak": peak_flops(dtype), **phases}


def peak_flops(dtype: torch.dtype) -> float:
    """The best FLOP/s of several large plain matmuls."""
    flops = []
    for size in (8192,) * 20 if peers.DEVICE.type == "cuda" else (1024, 2048) * 8:
        left, right, result = torch.randn(3, size, size, device=peers.DEVICE).to(dtype)
        began = peers.now()
        torch.mm(left, right.T, out=result)
        flops.append(2 * size**3 / (peers.now() - began))
    return max(flops)


def work_per_token(name: str, work: Workload, lengths: list[int]) -> float:
    """FLOPs that the contender spends on a real token. Padding does not count."""
    with torch.device("meta"):
        model = work.stock_model()
    is_dense = name == "trainer" or (name.startswith("trainer") and not work.model.startswith("modernbert"))
    length = sum(length**2 for length in lengths) / sum(lengths)
    return flops_per_token(model, length, 1.0 if is_dense else MASK_RATE, name.startswith("pretrain"))


def report(work: Workload, corpus: Path, runs: dict[str, list[dict[str, float]]]) -> None:
    lengths = list(map(len, work.rows(corpus)))
    peak = statistics.median(run["peak"] for results in runs.values() for run in results)
    print(f"\n{work}; matmul peak {peak / 1e9:,.0f} GFLOP/s")
    print(f"{'':<18}{'tokens/s':>9}{'range':>20}{'speed-up':>10}{'GiB':>6}{'MFU':>9}")
    first = None
    for name, results in runs.items():
        speeds = [run["speed"] for run in results]
        speed, spread = statistics.median(speeds), f"{min(speeds):,.0f} to {max(speeds):,.0f}"
        first = first or speed
        memory, mfu = max(run["memory"] for run in results), speed * work_per_token(name, work, lengths) / peak
        print(f"{name:<18}{speed:>9,.0f}{spread:>20}{first / speed:>9.2f}x{memory:>6.2f}{mfu:>9.0%}", flush=True)
    if ours := runs.get("pretrain"):
        fractions = {phase: statistics.mean(run[phase] for run in ours) for phase in PHASES}
        fractions["the rest"] = 1 - sum(fractions.values())
        print("pretrain's step:", ", ".join(f"{phase} {part:.1%}" for phase, part in fractions.items()), flush=True)


def main() -> None:
    is_cuda = peers.DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    suitable = [name for name in WORKLOADS if name.startswith("gpu") == is_cuda and not name.startswith("tiny")]
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=suitable)
    usual = [name for name in CONTENDERS if is_cuda or name != "pretrain-compiled"]
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=usual)
    parser.add_argument("--corpus", type=Path, default=books(), help="A folder of .jsonl files.")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="A hub id or a folder.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fp32", action="store_true", help="Run everything in fp32.")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        dtype = torch.float32 if options.fp32 else fastest_dtype(peers.DEVICE)
        work = replace(WORKLOADS[options.worker[1]], tokenizer=options.tokenizer)
        print(json.dumps(measure(options.worker[0], work, options.corpus, dtype)))
        return
    print(describe_machine() + "; run in fp32" * options.fp32)
    for workload in options.workloads:
        work = replace(WORKLOADS[workload], tokenizer=options.tokenizer)
        # For BERT on full-length sequences on a CPU, the tuned Trainer is the same as the plain one.
        is_tunable = is_cuda or work.paragraphs or work.model.startswith("modernbert")
        runs: dict[str, list] = {name: [] for name in options.contenders if is_tunable or name != "trainer-tuned"}
        for _ in range(options.repeats):
            for name, results in runs.items():
                results.append(in_fresh_process("benchmarks.throughput", [*sys.argv[1:], "--worker", name, workload]))
        report(work, options.corpus, runs)


if __name__ == "__main__":
    main()
