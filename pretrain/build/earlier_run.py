"""The run that this one continues or starts from, and where each source's example stream begins as a result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pretrain.build.starting_point import StartingPoint
from pretrain.checkpoints.format import MANIFEST, Checkpoint
from pretrain.checkpoints.history import CheckpointHistory
from pretrain.checkpoints.run_marker import RunMarker
from pretrain.checkpoints.state import RunState
from pretrain.config.durations import Progress
from pretrain.data.stream.mixing import Mixture, mix
from pretrain.data.stream.order import PartedStream, Stream, derive_seed
from pretrain.errors import UserError
from pretrain.runs.files import FINETUNING, MARKER
from pretrain.storage.remote import is_url
from pretrain.storage.remote_folder import RemoteFolder

ONE_SOURCE = "objective.one_source_per_batch"
"""In a contrastive run's identity, the size of such batches."""


@dataclass(frozen=True)
class EarlierRun:
    state: RunState | None
    """None for pretrained weights that come from no known run."""
    continues: bool = False
    """Whether this is the same run or a branch of it, as opposed to a second stage."""


@dataclass(frozen=True)
class StreamStart:
    """Of one source. Checkpoints store it under these names."""

    seed: int
    offset: int = 0
    """The examples that earlier stages took."""
    sizes: Sequence[int] = ()
    content: str = ""
    """A digest of what the examples are cut from, and how."""
    carried: int = 0
    """The examples that earlier phases of the same run took."""
    portion: Sequence[int] = ()
    """If it leaves text for a later phase: the tokens that it takes first, and in how many pieces."""
    is_parted: bool = False
    """Whether `sizes` are those of the parts of one epoch, and not of epochs."""

    @property
    def stream(self) -> Stream:
        return (PartedStream if self.is_parted else Stream)(self.sizes, self.seed, self.offset + self.carried)

    @property
    def mask_seed(self) -> int:
        """Even static masks differ from an earlier stage's."""
        return derive_seed("masks", self.seed, self.offset) if self.offset else self.seed


def find_earlier_run(name: str | None, start: StartingPoint, is_trained: bool, is_task: bool) -> EarlierRun | None:
    """`name` is `model.name`."""
    if start.restore in ("resume", "everything"):
        return EarlierRun(start.state, continues=True)
    if not (start.state or is_trained):
        return None
    state = start.state or state_behind(name or start.model_name)
    # Whichever pretrained model is fine-tuned, a seed gives the same split and the same order.
    had_labels = state and "data.column.label_name" in state.identity["data"]
    return None if is_task and not had_labels else EarlierRun(state)


def seed_of_source(seed: int, number: int, content: str, earlier: EarlierRun | None) -> StreamStart:
    """A second stage goes on where the first one stopped if it has the same examples, and otherwise shuffles anew."""
    seed = derive_seed("source", seed, number) if number else seed
    if not earlier:
        return StreamStart(seed, content=content)
    state, before = earlier.state, _streams(earlier.state)
    if earlier.continues:
        return replace(before[number], content=content) if number < len(before) else StreamStart(seed, content=content)
    if not state:
        return StreamStart(derive_seed("stage", seed), content=content)
    if same := [other for other, one in enumerate(before) if one.content == content]:
        other = number if number in same else same[0]
        mixing = state.recorded("data.weights"), state.recorded("data.temperature")
        order = mix([one.stream for one in before], *mixing, state.identity["stream"].get(ONE_SOURCE) or 1)
        position = state.progress.position
        taken = order.source_positions(position)[other] if isinstance(order, Mixture) else position
        return replace(before[other], offset=before[other].offset + taken)
    lineage = [value for one in before for value in (one.seed, one.offset)]
    return StreamStart(derive_seed("stage", seed, state.progress.position, *lineage), content=content)


def with_sizes(start: StreamStart, sizes: Sequence[int]) -> StreamStart:
    offset = start.offset * sum(sizes) // sum(start.sizes) if start.sizes else 0
    return replace(start, sizes=list(sizes), offset=offset, is_parted=False)


def progress_in_epochs_of(examples: int, state: RunState) -> Progress:
    """The same fraction of the same epoch, if the examples of the same data have since been cut differently."""
    progress, before = state.progress, state.recorded("data.examples_per_epoch")
    own = progress.in_phase
    done, skipped = (-(-count * examples // before) for count in (own.examples, own.skipped_examples))
    return replace(progress, examples=progress.examples - own.examples + done, skipped_examples=skipped)


def _streams(state: RunState | None) -> list[StreamStart]:
    return [StreamStart(**stored) for stored in state.data["streams"]] if state and state.data else []


def state_behind(name: str) -> RunState | None:
    """That of the run, the checkpoint or the fine-tuning whose weights a name stands for."""
    if is_url(name):
        run_url, _, last = name.rstrip("/").rpartition("/")
        with suppress(UserError):  # the model may be all that is shared
            if last == "model" and (marker := RunMarker.parse(RemoteFolder(run_url).read(MARKER) or b"", name)):
                return marker.finished
        return None
    path = Path(name).expanduser().resolve()
    run = path.parent if path.name == "model" else path
    run = min(run.glob("seed-*"), default=run) if (run / FINETUNING).is_file() else run
    if (run / MARKER).is_file():
        if (marker := RunMarker.parse((run / MARKER).read_bytes(), run)) and marker.finished:
            return marker.finished
        history = CheckpointHistory(run)
        path = next((Path(history.name_of(step)) for step in history.steps()), path)
    return Checkpoint(path).state if (path / MANIFEST).is_file() else None
