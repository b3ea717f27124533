"""The doctor's results, and how they are printed."""

import json
from dataclasses import dataclass, field

from pretrain.cluster.attempt import say
from pretrain.errors import redact

Outcome = tuple[str, str]
"""A finding, and a remedy that is empty if the check passed."""

_NAME_WIDTH = 20


@dataclass
class Report:
    """As text, each check is printed when it ends. As JSON, all are printed together by `close`."""

    as_json: bool
    checks: list[dict[str, str | bool | None]] = field(default_factory=list)

    @property
    def failed(self) -> set[str]:
        return {str(check["check"]) for check in self.checks if not check["ok"]}

    def add(self, host: str | None, check: str, finding: str, remedy: str) -> None:
        """`host` is None for a check of all hosts together."""
        is_new_host = not self.checks or self.checks[-1]["host"] != host
        entry = {"host": host, "check": check, "ok": not remedy}
        self.checks.append({**entry, "finding": redact(finding), "remedy": redact(remedy)})
        if self.as_json:
            return
        if is_new_host:
            say(host or "all hosts")
        text = f"{finding}\n{remedy}".strip().replace("\n", "\n" + " " * (9 + _NAME_WIDTH))
        say(f"  {'FAILED' if remedy else 'ok':<7}{check:<{_NAME_WIDTH}}{text}")

    def close(self) -> None:
        if self.as_json:
            print(json.dumps({"ok": not self.failed, "checks": self.checks}), flush=True)
