"""The results of the doctor's checks, and how they are printed."""

import json
from dataclasses import dataclass, field
from typing import Any

from pretrain.errors import echo, redact

Outcome = tuple[str, str]
"""A finding, and a remedy that is empty if the check passed."""

_NAME_WIDTH = 20


@dataclass
class CheckResults:
    """As text, each check is printed when it ends. As JSON, all are printed together by `close`."""

    as_json: bool
    checks: list[dict[str, Any]] = field(default_factory=list)

    @property
    def failed(self) -> set[str]:
        return {check["check"] for check in self.checks if not check["ok"]}

    def add(self, host: str | None, check: str, finding: str, remedy: str) -> None:
        """`host` is None for a check of all hosts together."""
        if not self.as_json:
            if not self.checks or self.checks[-1]["host"] != host:
                echo(host or "all hosts")
            text = f"{finding}\n{remedy}".strip().replace("\n", "\n" + " " * (9 + _NAME_WIDTH))
            echo(f"  {'FAILED' if remedy else 'ok':<7}{check:<{_NAME_WIDTH}}{text}")
        finding, remedy = redact(finding), redact(remedy)
        self.checks.append({"host": host, "check": check, "ok": not remedy, "finding": finding, "remedy": remedy})

    def close(self) -> None:
        if self.as_json:
            print(json.dumps({"ok": not self.failed, "checks": self.checks}), flush=True)
