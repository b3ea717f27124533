"""What the old programs have in common."""

import glob
import os
from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.migrate.draft import Draft
from pretrain.storage.text import read_json

LAUNCHING = "Hosts and ranks are the launcher's business: `pretrain launch` takes a --hostfile."
LOGGING = "The log, metrics.jsonl and tensorboard/ are always in the run's folder."
POSITIONS = 512


def at_hand(path: str) -> bool:
    return os.path.isfile(os.path.expanduser(path))  # noqa: PTH111, PTH113  # these take any text


def json_at_hand(path: str) -> dict[str, Any] | None:
    return read_json(Path(path).expanduser()) if at_hand(path) else None


def inside(folder: str, name: str) -> str:
    """Not through pathlib, which would take a slash out of a URL."""
    return f"{folder.rstrip('/')}/{name}"


def as_path(name: str) -> str:
    """So that it is not taken for a preset or a hub id."""
    return name if name.startswith(("/", "./", "../", "~")) or "://" in name else f"./{name}"


def set_output(draft: Draft, flag: str, fallback: str, is_taken: bool = False) -> None:
    """A run needs a folder of its own, so it goes below one that holds the old program's files."""
    folder = (getattr(draft.old, flag) or fallback).removesuffix(".bin")
    has_files = any(glob.iglob("*", root_dir=os.path.expanduser(folder)))  # noqa: PTH111, PTH207
    if is_taken or (has_files and not at_hand(inside(folder, "run.json"))):
        draft.set("output", inside(folder, "migrated"), flag, note="that folder holds other files")
    else:
        draft.set("output", folder, flag)


def set_optimizer(draft: Draft, rate: str, eps: float = 1e-6) -> None:
    draft.set("optimizer.name", "bertadam", note="Adam without bias correction")
    draft.take("optimizer.lr", rate)
    draft.set("optimizer.eps", eps)
    draft.set("optimizer.weight_decay", 0.01)


def set_engine(draft: Draft, is_half: bool, *flags: str, stage: int = 1) -> None:
    draft.set("deepspeed.zero_optimization.stage", stage)
    note = "bf16 is steadier on GPUs that have it, and fp16 is slow on a CPU" if is_half else "fp32"
    draft.set("deepspeed.fp16.enabled", is_half, *flags, note=note)
    draft.set("deepspeed.gradient_clipping", 1.0)


def hold_nothing_out(draft: Draft) -> None:
    draft.set("data.holdout", 0, note="the old program trained on everything")
    draft.set("eval_every", 0, note="remove this and data.holdout for a held-out loss")


def keep_every_checkpoint(draft: Draft, steps: int, *flags: str) -> None:
    draft.set("checkpoint.every", steps, *flags)
    draft.set("checkpoint.keep_every", steps, note="the old program removed none")


def set_batch_of_processes(draft: Draft, processes: int, *flags: str) -> None:
    """For the two programs that divide --train_batch_size into whole micro-batches."""
    size, parts = draft.old.train_batch_size, draft.old.gradient_accumulation_steps
    if parts > size:
        raise UserError(
            f"--gradient_accumulation_steps is {parts}, but --train_batch_size is {size}.",
            "The old program divided the batch by it, so it cannot be larger.",
        )
    flags = ("train_batch_size", "gradient_accumulation_steps", *flags)
    note = f"{size // parts} x {parts} for each of {processes} process{'es' * (processes > 1)}"
    draft.set("batch.sequences", size // parts * parts * processes, *flags, note=note)


def set_first_bert_schedule(draft: Draft, steps: str, rate: str, warmup: str, done: int = 0) -> None:
    """A line from the full rate at step 0 to none at the last, with the warm-up in place of its start.

    Of a run that has `done` steps behind it, this gives the rest.
    """
    total, peak = getattr(draft.old, steps), getattr(draft.old, rate)
    warm = int(total * getattr(draft.old, warmup))
    draft.set("steps", total - done, steps, note=f"less the {done} that are done" if done else "")
    draft.set("schedule.name", "linear")
    draft.set("schedule.warmup", max(0, warm - done), warmup, note="in steps")
    draft.set("schedule.decay_from_start", True)
    if done:
        draft.set("optimizer.lr", peak * (total - done) / total, rate, note=f"where its line stood at step {done}")
    if 0 < done < warm:
        draft.warn(f"Step {done} is inside the warm-up, whose rest rises from 0 again here.")


def bert_shape(layers: int, width: int, heads: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return sizes | {"intermediate_size": 4 * width}
