"""Whether a labelled run read single texts. One of format 1 or 2 goes on so, though a pair may now be found."""

import hashlib
from contextlib import suppress
from pathlib import Path

from pretrain.checkpoints.format import Checkpoint, DamagedCheckpoint
from pretrain.checkpoints.history import CheckpointHistory
from pretrain.checkpoints.run_marker import RunMarker
from pretrain.checkpoints.state import RunState
from pretrain.data.store.shard import Fingerprint

NO_SECOND_TEXT = ("data.target_column", "none")


def read_single_texts(run: Path) -> bool:
    state = _last_state(run)
    return state is not None and not state.data and trained_on_pairs(state) is False


def trained_on_pairs(state: RunState) -> bool | None:
    """None if the run has no record of it, as with data that was tokenized already."""
    facts = state.identity["data"]
    if "data.column.target" not in facts:
        return None
    return facts["data.column.target"] != of_empty_texts(facts["data.documents"])


def _last_state(run: Path) -> RunState | None:
    if (marker := RunMarker.of(run)) and marker.finished:
        return marker.finished
    history = CheckpointHistory(run)
    for step in history.steps():
        with suppress(DamagedCheckpoint):
            return Checkpoint(Path(history.name_of(step))).state
    return None


def of_empty_texts(count: int) -> str:
    one, total = Fingerprint(int.from_bytes(hashlib.blake2b(digest_size=16).digest()), 1), Fingerprint()
    for bit in f"{count:b}":
        total += total + one if bit == "1" else total
    return str(total)
