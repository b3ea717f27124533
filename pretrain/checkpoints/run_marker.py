"""run.json, which marks a folder as a run's and holds the state of its exported model. Nothing here imports torch."""

import json
import uuid
from dataclasses import dataclass
from typing import Any

from pretrain.checkpoints.state import FORMAT, RunState
from pretrain.errors import refuse_newer


@dataclass(frozen=True)
class RunMarker:
    finished: RunState | None
    """The state at which `model/` was written, unless the run has continued since."""

    def to_json(self) -> dict[str, Any]:
        # The random `written` distinguishes this folder from one of the same name on another host's disk.
        finished = self.finished and self.finished.to_json()
        return {"format": FORMAT, "program": "pretrain", "written": uuid.uuid4().hex, "finished": finished}

    @classmethod
    def parse(cls, content: bytes, name: object) -> "RunMarker | None":
        """None if the file is damaged, or if another program wrote it."""
        try:
            stored = json.loads(content)
            if stored["program"] != "pretrain":
                return None
            refuse_newer(name, stored["format"], FORMAT)
            return cls(stored["finished"] and RunState.from_json(stored["finished"], stored["format"]))
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
