"""The stages that set up all the phases of a run at once, so that none can fail after another has trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pretrain.build.data import Data, cut_examples, read_data
from pretrain.build.few_examples import check_draw
from pretrain.build.inputs import Inputs, resolve_inputs
from pretrain.build.intervals import Intervals
from pretrain.build.phase_models import check_succession
from pretrain.build.phase_selections import warn_of_other_selections
from pretrain.build.phase_splits import split_phases
from pretrain.build.phase_streams import Reader, carry_places
from pretrain.build.settings import Settings
from pretrain.build.starting_point import StartingPoint
from pretrain.checkpoints.state import RunState
from pretrain.config.experiment import Experiment
from pretrain.config.phases import Phase
from pretrain.data.tasks import Executor
from pretrain.distributed import Ranks
from pretrain.errors import UserError
from pretrain.models.given import GivenModel
from pretrain.objectives import objective_of
from pretrain.objectives.builtin.lm import CAUSAL


@dataclass(frozen=True)
class PhaseInputs:
    phase: Phase
    settings: Settings
    start: StartingPoint
    """If the run goes on, this has the phase's own last state, or none."""
    inputs: Inputs

    @property
    def experiment(self) -> Experiment:
        return self.settings.experiment

    @property
    def has_started(self) -> bool:
        return self.start.continues and self.start.state is not None


@dataclass(frozen=True)
class Plan:
    """A run's phases, with their data. A run that lists none has one."""

    phases: Sequence[PhaseInputs]
    separate: Sequence[Data]
    """Each phase's data, in the order that it would have without the others."""
    splits: dict[str, Any]
    """What `PhaseState.splits` stores."""

    def data(self, ended: Sequence[RunState], ranks: Ranks, warns: bool = False) -> list[Data]:
        """Each phase's. It is final up to the one that follows the `ended` phases, and a forecast after that."""
        if self.phases[0].phase.name is None:
            return list(self.separate)
        readers = []
        for number, (one, data) in enumerate(zip(self.phases, self.separate, strict=True)):
            expected = Intervals.of(one.experiment, data.order).expected_examples(
                one.experiment.batch, data.mean_length
            )
            taken = ended[number].progress.position if number < len(ended) else expected
            readers.append(Reader(one.phase, one.inputs.objective, data, expected, taken, one.has_started))
        with ranks.together():
            return carry_places(readers, warns)


def for_finding_start(phases: Sequence[Phase], first: Experiment) -> Experiment:
    """Without `model.name`, the objective picks the model. An encoder can be causal, but a decoder cannot be masked."""
    others = (phase.experiment for phase in phases if phase.experiment.objective.name not in CAUSAL)
    return replace(first, objective=next(others, first).objective)


def states_by_phase(phases: Sequence[Phase], start: StartingPoint) -> list[RunState]:
    """The last state of each phase that has trained. A run without phases counts as a first phase of any name."""
    if not (start.continues and start.state):
        return []
    if not (stored := start.state.phase):
        return [start.state]
    names = [*(state.phase.name for state in stored.ended if state.phase), stored.name]
    if [phase.name for phase in phases[: len(names)]] != names:
        listed = ", ".join(str(phase.name) for phase in phases) if phases[0].name else "no phases"
        raise UserError(
            f"The run has trained in the phases {', '.join(names)}, but the experiment lists {listed}.",
            "List those first, in that order. Or choose another output: there, start.checkpoint can load the weights.",
        )
    return [*stored.ended, start.state]


def resolve_phases(
    phases: Sequence[Phase],
    settings: Sequence[Settings],
    start: StartingPoint,
    ranks: Ranks,
    given: GivenModel | None = None,
    store: str | None = None,
) -> list[PhaseInputs]:
    """`resolve_inputs` for each phase, and the checks that one model can go through them all."""
    states, resolved = states_by_phase(phases, start), list[PhaseInputs]()
    for phase, own in zip(phases, settings, strict=True):
        state = next(iter(states[phase.number :]), None) if start.continues else start.state
        own_start, experiment = replace(start, state=state or start.state), own.experiment
        with phase.naming_errors():
            with ranks.together():
                check_records(phase)
            first = resolved[0].inputs.files if resolved else None
            inputs = resolve_inputs(
                experiment, own_start, ranks, store=store, given=given, first_files=first, phases=phases
            )
            if resolved and phase.number >= len(states):
                with ranks.together():
                    check_succession(resolved[-1].inputs, inputs)
                inputs = replace(
                    inputs, earlier=None, chosen_tokenizer=replace(inputs.chosen_tokenizer, is_resumed=False)
                )
        resolved.append(PhaseInputs(phase, own, replace(start, state=state), inputs))
    return resolved


def load_phases(phases: Sequence[PhaseInputs], ranks: Ranks, executor: Executor) -> Plan:
    """`load_data` for each phase, with all their validation text kept out of each."""
    readings, separate = [], []
    for one in phases:
        with one.phase.naming_errors():
            readings.append(read_data(one.experiment, one.inputs, ranks, executor))
    states = [one.start.state for one in phases if one.has_started and one.start.state]
    stored: Mapping[str, Any] = states[-1].phase.splits if states and states[-1].phase else {}
    with ranks.together():
        if ranks.is_main:
            warn_of_other_selections([one.phase for one in phases], readings, len(states))
        splits, planned = split_phases(readings, len(states), stored)
        for one, reading, split in zip(phases, readings, splits, strict=True):
            with one.phase.naming_errors():
                separate.append(cut_examples(reading, split))
    phases = [replace(one, inputs=reading.inputs) for one, reading in zip(phases, readings, strict=True)]
    return Plan(phases, separate, planned)


def check_records(phase: Phase) -> None:
    """Each phase would number the classes of its own records, and choose a length by them."""
    check_draw(phase.experiment, has_phases=bool(phase.name))
    name = phase.experiment.objective.name
    column = objective_of(phase.experiment.objective).needs.column if phase.name else None
    if column == "label":
        raise UserError(
            f"objective.name: {name} trains on labels, which a run with phases cannot.",
            "Train on them in a run of its own, as `pretrain finetune` does.",
        )
    if column and not phase.experiment.data.max_length:
        raise UserError(f"data.max_length is not set, which {name} needs in a run with phases.", "Set it.")
