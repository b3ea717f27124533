"""The peak memory and the time of `pretrain convert`, on checkpoints that hold Adam's state too. Linux only."""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

from benchmarks.common import TOKENIZER, books, describe_machine, in_fresh_process


def make_sources(folder: Path, model_name: str) -> dict[str, float]:
    """Write a checkpoint after one step of pretrain, and another after one step of plain DeepSpeed with ZeRO-3."""
    import torch
    import transformers

    import pretrain
    from pretrain import distributed
    from pretrain.engine.deepspeed_import import load_deepspeed

    experiment = pretrain.Experiment(output=str(folder / "run"), steps=1, eval_every=0, device="cpu", deepspeed={})
    experiment.model.name, experiment.tokenizer.name = model_name, TOKENIZER
    experiment.data.train, experiment.batch.sequences = str(books()), 1
    pretrain.train(experiment)
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder / "run" / "model")
    model.config.save_pretrained(folder / "zero3")
    size = sum(parameter.nbytes for parameter in model.parameters())
    config = {"train_batch_size": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7}}
    deepspeed, ids = load_deepspeed(distributed.join("cpu").device), torch.arange(8)[None]
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(ids, labels=ids).loss)
    engine.step()
    engine.save_checkpoint(folder / "zero3")
    return {"weights": size}


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def measure(arguments: list[str]) -> dict[str, float]:
    """Mapped files count as memory. The imports are neither timed nor counted."""
    import transformers

    import pretrain.conversion.pipeline  # noqa: F401
    from pretrain.commands.convert import run

    transformers.BertForMaskedLM  # noqa: B018
    imports, began = resident_bytes("VmRSS"), time.perf_counter()
    run(arguments)
    return {"imports": imports, "peak": resident_bytes("VmHWM") - imports, "seconds": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="bert-base")
    parser.add_argument("--make", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.make or options.measure:
        print(json.dumps(make_sources(options.make, options.model) if options.make else measure(options.measure)))
        return
    with tempfile.TemporaryDirectory() as folder:
        weights = in_fresh_process("benchmarks.conversion", ["--model", options.model, "--make", folder])["weights"]
        print(f"{describe_machine()}\n{options.model}: {weights / 2**20:.0f} MiB of fp32 weights")
        ours, theirs = f"{folder}/run/checkpoints/step-1", f"{folder}/zero3"
        for label, arguments in {
            "our checkpoint": [ours],
            "DeepSpeed, ZeRO-3": [theirs],
            "DeepSpeed, to UER": [theirs, "--to=uer"],
            "the mean of both": [ours, theirs, "--average"],
        }.items():
            command = json.dumps([*arguments, f"{folder}/out", "--overwrite"])
            found = in_fresh_process("benchmarks.conversion", ["--measure", command])
            print(
                f"{label:<20}{found['peak'] / 2**20:6.0f} MiB, {found['peak'] / weights:.2f} x the weights, above "
                f"{found['imports'] / 2**20:.0f} MiB of imports; {found['seconds']:.1f} s"
            )


if __name__ == "__main__":
    main()
