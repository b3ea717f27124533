"""DeepSpeed's hostfile: a line like `host1 slots=8` for each host."""

import re
import socket
from dataclasses import dataclass
from pathlib import Path

from pretrain.errors import UserError
from pretrain.storage.text import read_text

# A name cannot start with a dash, which ssh would take for an option.
_LINE = re.compile(r"(\w[\w.:@-]*)(?:\s+slots\s*=\s*([1-9][0-9]{0,3}))?")


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None = None
    """Ranks to start there. None: one for each GPU, or one if there is none."""

    @property
    def is_local(self) -> bool:
        return self.name in ("localhost", "127.0.0.1", socket.gethostname())


def read_hostfile(path: Path) -> list[Host]:
    hosts: dict[str, Host] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(entry)):
            raise UserError(f"{path}, line {number}: cannot read {entry[:80]!r}.", "Write `host1 slots=8`.")
        if match[1] in hosts:
            raise UserError(f"{path}, line {number}: {match[1]} is listed twice.", "Merge its slots into one line.")
        hosts[match[1]] = Host(match[1], int(match[2]) if match[2] else None)
    if not hosts:
        raise UserError(f"{path} lists no host.", "Write a line like `host1 slots=8` for each.")
    return list(hosts.values())
