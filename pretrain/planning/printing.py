"""A plan, for a person to read."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from pretrain.metrics.formatting import UNKNOWN, count, duration, size, table
from pretrain.storage.text import printable

_WIDTH = 110


def as_text(plan: Mapping[str, Any]) -> str:
    about = _about(plan)
    epoch = f"{about}{count(plan['tokens_per_epoch'])} tokens an epoch, {plan['data']}"
    passes = f", ~{count(plan['epochs'])} epochs" if plan["epochs"] else ""
    each = size(plan["device_memory_bytes"])
    disk, has_length = plan["disk"], plan["steps"] is not None
    rows = {
        "Model": f"{plan['model']}, {plan['parameters']:,} parameters",
        "Data": epoch if plan["tokens_per_epoch"] else "not counted",
        "Tokenizing": _tokenizing(plan),
        "Length": f"~{count(plan['tokens'])} tokens in {plan['steps']:,} steps{passes}"
        if has_length
        else "unknown: it is given in epochs. Set steps or tokens to see the totals",
        "Batch": f"~{plan['tokens_per_step']:,} tokens a step, {_micro_batches(plan)}",
        "Work": f"~{plan['flops_per_token']:.3g} FLOPs a token"
        + (f", ~{plan['flops']:.3g} in all" if has_length else ""),
        "Hardware": f"{plan['ranks']} x {plan['device']}, {each} each, {plan['precision']}",
        "Time": f"~{plan['seconds_per_step']:.3g} s a step on the devices"
        + (f", ~{duration(plan['seconds'])} in all" if has_length else ""),
        "Host": _host(plan),
        "Checkpoint": f"~{size(plan['checkpoint_bytes'])}, ~{size(disk['output_bytes'])} in all for the run's folder"
        + _room(disk["output_free_bytes"], disk["output_fits"]),
        "Cache": _cache(disk),
    }
    if plan["phases"]:  # their table has the rest
        rows = {name: text for name, text in rows.items() if name not in ("Data", "Batch", "Host")}
        rows["Work"] = f"~{plan['flops']:.3g} FLOPs" if has_length else "unknown"
        rows["Time"] = f"~{duration(plan['seconds'])} on the devices" if has_length else "unknown"
    stages = [["ZeRO", "", "memory a device", "of which state", "sent a step"]] + [
        [
            str(row["stage"]),
            ", ".join(["as set"] * (row["stage"] == plan["stage"]) + ["does not fit"] * (not row["fits"])),
            *(
                f"~{size(row[key])}" if row[key] else "-"
                for key in ("memory_bytes", "state_bytes", "communication_bytes")
            ),
        ]
        for row in plan["stages"]
    ]
    notes = as_list(plan["assumptions"])
    layouts = [table(stages, 2), _advice(plan["recommended"])]
    if plan["phases"]:
        layouts = [_phases(plan["phases"]), f"Phase {plan['largest_phase']} needs the most memory:", *layouts]
    return "\n\n".join([table(list(rows.items()), 2), *layouts, f"~ marks an estimate.\n{notes}"])


def as_list(notes: Sequence[str]) -> str:
    return "\n".join(
        textwrap.fill(printable(note), _WIDTH, initial_indent="- ", subsequent_indent="  ", break_long_words=False)
        for note in notes
    )


def _about(plan: Mapping[str, Any]) -> str:
    return "" if plan["data"] == "counted" else "~"


def _phases(phases: Sequence[Mapping[str, Any]]) -> str:
    """A column for each."""

    def estimate(text: str) -> str:
        return text if text == UNKNOWN else f"~{text}"

    def column(phase: Mapping[str, Any]) -> dict[str, str]:
        host, epoch = phase["host_seconds_per_step"], phase["tokens_per_epoch"]
        return {
            "Phase": phase["name"],
            "objective": phase["objective"],
            "sequence length": f"{phase['max_length']:,}",
            "steps": UNKNOWN if phase["steps"] is None else f"{phase['steps']:,}",
            "tokens": estimate(count(phase["tokens"])),
            "tokens an epoch": _about(phase) + count(epoch) if epoch else "not counted",
            "epochs": estimate(count(phase["epochs"])),
            "tokens a step": f"~{phase['tokens_per_step']:,}",
            "micro-batches a device": f"{phase['accumulation']} of ~{phase['micro_tokens']:,}",
            "memory a device": f"~{size(phase['memory_bytes'])}" + ", does not fit" * (not phase["fits"]),
            "seconds a step, devices": f"~{phase['seconds_per_step']:.3g}",
            "seconds a step, host": UNKNOWN if host is None else f"{host:.3g}",
            "limited by": phase["limited_by"] or UNKNOWN,
            "time on the devices": estimate(duration(phase["seconds"])),
        }

    columns = list(map(column, phases))
    return table([[name, *(one[name] for one in columns)] for name in columns[0]])


def _tokenizing(plan: Mapping[str, Any]) -> str:
    if not (seconds := plan["tokenizing_seconds"]):
        return "not measured" if seconds is None else "nothing left to do"
    cores, hours = plan["tokenizing_cores"], plan["tokenizing_core_hours"]
    return f"~{duration(seconds)} on {cores} core{'s' * (cores > 1)} of this machine, ~{count(hours)} core-hours"


def _cache(disk: Mapping[str, Any]) -> str:
    if disk["cache_bytes"] is None:
        return "unknown" + _room(disk["cache_free_bytes"], None)
    passing = f", of which ~{size(disk['temporary_bytes'])} only while tokenizing" * bool(disk["temporary_bytes"])
    return f"~{size(disk['cache_bytes'])} on each host{passing}" + _room(disk["cache_free_bytes"], disk["cache_fits"])


def _room(free: int | None, fits: bool | None) -> str:
    return "" if free is None else f"; {size(free)} free" + ". It does not fit" * (fits is False)


def _host(plan: Mapping[str, Any]) -> str:
    if (seconds := plan["host_seconds_per_step"]) is None:
        return "not measured"
    building = f"{seconds:.3g} s a step to build a rank's batch"
    if plan["limited_by"] == "devices":
        return f"{building}, while the devices compute"
    total = f", ~{duration(seconds * plan['steps'])} in all" if plan["steps"] else ""
    return f"{building}{total}. The host is the limit: the devices would wait"


def _micro_batches(layout: Mapping[str, Any]) -> str:
    number = layout["accumulation"]
    return f"{number} micro-batch{'es' * (number > 1)} of ~{layout['micro_tokens']:,} on each device"


def _advice(best: Mapping[str, Any] | None) -> str:
    if not best:
        return "No shipped JSON fits. Use more or larger devices, or lower data.max_length."
    return (
        f"Recommended: {' '.join(best['flags'])}\n"
        f"             Accumulation {best['accumulation']}, which training finds by itself: {_micro_batches(best)}, "
        f"in ~{size(best['memory_bytes'])}."
    )
