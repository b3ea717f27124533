"""Real tokens per second through the whole training loop: pretrain and transformers.Trainer, in turn.

Both get the same model, tokenizer, text, batch, dropout, mask rate and optimizer, each at the machine's fastest
precision. The first steps warm up and are not timed.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.common import TOKENIZER, books, describe_machine, in_fresh_process

WARM_STEPS = 3
RATE = 1e-4

Marks = list[tuple[float, int]]
"""After each step: the time, and the real tokens so far."""


def run_pretrain(options: argparse.Namespace, output: str) -> Marks:
    import pretrain

    marks: Marks = []

    class Clock(pretrain.Callback):
        def on_log(self, metrics: Mapping[str, float]) -> None:
            marks.append((time.perf_counter(), int(metrics["tokens"])))

    experiment = pretrain.Experiment(output=output, steps=WARM_STEPS + options.steps, log_every=1, eval_every=0)
    experiment.model.name, experiment.tokenizer.name = options.model, TOKENIZER
    experiment.data.train, experiment.data.max_length = str(options.corpus), options.length
    experiment.batch.sequences, experiment.optimizer.lr = options.sequences, RATE
    experiment.deepspeed = "zero0_fp32" if options.fp32 else None
    pretrain.train(experiment, [Clock()])
    return marks


def run_trainer(options: argparse.Namespace, output: str) -> Marks:
    import torch
    import transformers

    from pretrain.engine.hardware import fastest_dtype
    from pretrain.models.presets import PRESETS

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    texts = [json.loads(line)["text"] for file in sorted(options.corpus.glob("*.jsonl")) for line in file.open()]
    width = options.length - 2
    rows = [
        {"input_ids": [tokenizer.cls_token_id, *ids[start : start + width], tokenizer.sep_token_id]}
        for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]
        for start in range(0, len(ids) - width + 1, width)
    ]
    marks: Marks = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, _arguments: Any, state: Any, _control: Any, **_: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append((time.perf_counter(), state.global_step * options.sequences * options.length))

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.float32 if options.fp32 else fastest_dtype(device)
    config = transformers.AutoConfig.for_model(**PRESETS[options.model], vocab_size=len(tokenizer), pad_token_id=0)
    transformers.Trainer(
        model=transformers.AutoModelForMaskedLM.from_config(config),
        args=transformers.TrainingArguments(
            output,
            max_steps=WARM_STEPS + options.steps,
            per_device_train_batch_size=options.sequences,
            learning_rate=RATE,
            weight_decay=0.01,
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=rows,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15),
        callbacks=[Clock()],
    ).train()
    return marks


CONTENDERS: dict[str, Callable[[argparse.Namespace, str], Marks]] = {"pretrain": run_pretrain, "Trainer": run_trainer}


def measure(options: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output:
        marks = CONTENDERS[options.worker](options, output)
    (began, before), (ended, after) = marks[WARM_STEPS - 1], marks[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"speed": (after - before) / (ended - began), "memory": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=books(), help="A folder of .jsonl files.")
    parser.add_argument("--model", default="bert-mini", help="A preset.")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=10, help="Timed steps in each run.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fp32", action="store_true", help="Hold both to fp32.")
    parser.add_argument("--worker", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(options)))
        return
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    for _ in range(options.repeats):
        for name in CONTENDERS:
            runs[name].append(in_fresh_process("benchmarks.throughput", [*sys.argv[1:], "--worker", name]))
    print(describe_machine())
    print(f"{options.model}, {options.sequences} rows of {options.length}{', fp32' * options.fp32}")
    medians = {}
    for name, results in runs.items():
        speeds = [result["speed"] for result in results]
        medians[name] = statistics.median(speeds)
        memory = max(result["memory"] for result in results)
        print(f"{name:<10}{medians[name]:>9,.0f} tokens/s ({min(speeds):,.0f} to {max(speeds):,.0f}), {memory:.1f} GiB")
    print(f"ratio     {medians['pretrain'] / medians['Trainer']:>9.2f}")


if __name__ == "__main__":
    main()
