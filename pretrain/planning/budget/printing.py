"""A proposal, for a person to read after its plan."""

import shlex
from collections.abc import Mapping
from typing import Any

from pretrain.config import yaml_text
from pretrain.errors import redact
from pretrain.metrics.formatting import count, duration, table
from pretrain.planning.printing import as_list
from pretrain.storage.text import printable


def as_text(plan: Mapping[str, Any]) -> str:
    budget = plan["budget"]
    parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in budget["time"].items() if seconds >= 0.05)
    speed = "timed on this machine" if budget["is_timed"] else "assumed: no GPU has been measured"
    rows = [
        ["Budget", f"{duration(budget['seconds'])}, of which the run takes ~{duration(budget['planned_seconds'])}"],
        ["Of that", parts],
        ["Speed", f"~{count(budget['tokens_per_second'])} tokens/s, {speed}"],
        ["Kept", f"your {', '.join(budget['kept'])}" if budget["kept"] else "no setting of yours limits the proposal"],
    ]
    points = [["", "Reference", "", "optimizer", "FLOPs", "shape", "tokens", "batch", "lr"]] + [
        [
            "*" * point["is_used"],
            point["name"],
            "measured by us" if point["origin"] == "measured" else "published",
            point["optimizer"],
            f"{point['flops']:.1e}",
            point["shape"],
            count(point["tokens"]),
            count(point["batch_tokens"]),
            f"{point['lr']:g}",
        ]
        for point in budget["references"]
    ]
    settings = "\n".join(f"    {printable(line)}" for line in redact(yaml_text.dump(plan["experiment"])).splitlines())
    command = printable(f"pretrain {'launch' if plan['ranks'] > 1 else 'train'} --config {shlex.quote(budget['file'])}")
    proposal = [table(rows, 2), table(points, 4), as_list(budget["basis"]), f"The experiment:\n{settings}"]
    return "\n\n".join([*proposal, f"To run it: {command}"])
