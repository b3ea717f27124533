"""Fitting an experiment into a time. It takes rounds, since the speed and the model depend on each other."""

import copy
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pretrain.build.job import check_experiment
from pretrain.config.durations import Duration
from pretrain.config.experiment import Experiment
from pretrain.config.layers import apply_flag, set_key
from pretrain.config.phases import phases_of
from pretrain.engine.process_state import preserved_process
from pretrain.errors import UserError
from pretrain.metrics.console import Console
from pretrain.metrics.formatting import count, duration
from pretrain.models.given import GivenModel
from pretrain.planning import costs
from pretrain.planning.budget import references, scaling
from pretrain.planning.budget.explaining import explain
from pretrain.planning.budget.given import Given
from pretrain.planning.budget.point import DURATIONS
from pretrain.planning.budget.scaling import Choice, Limits
from pretrain.planning.budget.time_use import TimeUse
from pretrain.planning.budget.timing import Timer
from pretrain.planning.machine import Machine

USED_SHARE = 0.9
"""Of the budget. The rest is for a machine that is slower than when it was timed."""
FEWEST_STEPS = 50

_ROUNDS = 3
_LEAST_TOKENS_PER_RANK = {"cpu": 512, "cuda": 4096}
_DECIDES_SPEED = ("model.name", "model.overrides", "tokenizer.vocab_size", "data.max_length", "batch.tokens")
_HOPELESS = 10
"""A step that is estimated to be this many times too slow is not worth timing."""

Plan = dict[str, Any]


@preserved_process()
def plan(
    experiment: Experiment,
    seconds: float,
    ranks: int | None,
    gpu: str | None,
    mfu: float,
    keep: Collection[str],
    model: GivenModel | None,
) -> tuple[Experiment, Plan]:
    """The proposed experiment, and its plan with the key `budget`."""
    experiment = check_experiment(experiment)
    machine = Machine.find(ranks, gpu, experiment.device)
    given = Given.of(experiment, machine.ranks.size, keep)
    timer = None if machine.sheet else Timer(model, _HOPELESS * seconds / FEWEST_STEPS)
    return _Fitting(given, machine, seconds, ranks, gpu, mfu, timer).propose()


@dataclass(frozen=True)
class _Fitting:
    given: Given
    machine: Machine
    seconds: float
    ranks: int | None
    gpu: str | None
    mfu: float
    timer: Timer | None
    """None for hardware that is not here."""

    def propose(self) -> tuple[Experiment, Plan]:
        size, seconds = self.machine.ranks.size, USED_SHARE * self.seconds
        limits = Limits(least_batch=size * _LEAST_TOKENS_PER_RANK[self.machine.ranks.device.type])
        flops = seconds * size * self.mfu * self.machine.peak_flops(self.machine.fastest)
        survey = costs.plan(experiment_of(self.given, self._choose(flops, limits)), self.ranks, self.gpu, self.mfu)
        limits, own_shares = self._learn(survey, limits)
        choice = self._choose(flops, limits)
        for rounds_left in reversed(range(_ROUNDS)):
            choice, limits, flags, timed = self._fit_memory(choice, flops, limits)
            shares = own_shares or [phase.share for phase in choice.phases] or [1.0]
            use = self._time_use(experiment_of(self.given, choice, flags), timed, shares)
            tokens = use.tokens_in(seconds)
            parts = zip(shares, timed["phases"] or [timed], strict=True)
            flops = max(tokens, 1) * sum(share * part["flops_per_token"] for share, part in parts)
            better = self._choose(flops, limits)
            is_settled = _speed_of(better) == _speed_of(choice)
            choice = better if is_settled or rounds_left else choice
            if is_settled:
                break
        if sum(use.steps(tokens)) < FEWEST_STEPS:
            raise self._too_small(use.seconds(use.tokens_for(FEWEST_STEPS + 1)))
        most = max(scaling.most_tokens(self.given, limits.corpus_tokens), use.tokens_for(FEWEST_STEPS + 1))
        experiment = experiment_of(self.given, choice, flags, use.steps(min(tokens, most)))
        _refuse_long_durations(experiment, timed)
        final = self._plan(experiment)
        time_use = use.seconds(min(tokens, most))
        found = {"seconds": self.seconds, "planned_seconds": sum(time_use.values()), "time": time_use}
        found |= {"is_timed": bool(self.timer), "tokens_per_second": final["tokens"] / time_use["training"]}
        return experiment, final | {"budget": found | explain(self.given, choice, limits, final, flags, most < tokens)}

    def _choose(self, flops: float, limits: Limits) -> Choice:
        with Console(sys.stderr):  # transformers would remark on the special ids of models without a tokenizer
            return scaling.choose(self.given, flops, limits)

    def _learn(self, survey: Plan, limits: Limits) -> tuple[Limits, list[float]]:
        """What does not depend on the choice. The user's phases keep their shares of the tokens."""
        parts = survey["phases"] or [survey]
        main = max(parts, key=lambda part: part["tokens"] or 0)
        limits = replace(limits, corpus_tokens=main["tokens_per_epoch"])
        if "model" in self.given.kept:
            limits = replace(limits, own_token_flops=main["flops_per_token"])
        if not self.given.experiment.phases:
            return limits, []
        if not survey["tokens"]:
            problem = "--budget keeps each phase's share of the tokens, but the size of an epoch is unknown."
            raise UserError(problem, "Give the phases' lengths in steps or tokens.")
        return limits, [part["tokens"] / survey["tokens"] for part in parts]

    def _fit_memory(self, choice: Choice, flops: float, limits: Limits) -> tuple[Choice, Limits, list[str], Plan]:
        """With the flags of a leaner layout, or else with a smaller model."""
        while True:
            if (plan := self._plan(experiment_of(self.given, choice)))["fits"]:
                return choice, limits, [], plan
            given, advice = self.given.experiment, plan["recommended"]
            # What offloading costs is not estimated, so no time could be promised.
            is_usable = advice and "offload" not in advice["deepspeed"]
            if is_usable and given.deepspeed is None and not given.batch.micro_tokens:
                flags = advice["flags"]
                return choice, limits, flags, self._plan(experiment_of(self.given, choice, flags))
            if not choice.shape or choice.shape.size == references.ladder()[0].size:
                raise UserError(
                    f"{plan['model']} does not fit in the memory of {plan['device']} with these settings.",
                    "Run `pretrain plan` without --budget, to see what each ZeRO stage needs.",
                )
            limits = replace(limits, largest_size=choice.shape.size - 1)
            choice = self._choose(flops, limits)

    def _plan(self, experiment: Experiment) -> Plan:
        return costs.plan(experiment, self.ranks, self.gpu, self.mfu, self.timer)

    def _time_use(self, experiment: Experiment, plan: Plan, shares: Sequence[float]) -> TimeUse:
        """`plan` is the latest that was made."""
        timings = self.timer.asked[-len(shares) :] if self.timer else []
        trains_tokenizer = not (experiment.tokenizer.name or self.given.is_pretrained)
        return TimeUse.of(experiment, plan, shares, timings, trains_tokenizer)

    def _too_small(self, needed: Mapping[str, float]) -> UserError:
        parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in needed.items() if seconds >= 1)
        remedies = [f"Give at least {duration(1.1 * sum(needed.values()) / USED_SHARE)}"]
        remedies += ["take less text with data.max_tokens"] * (needed["preparing"] > needed["training"])
        remedies += ["set eval_every: 0"] * (needed["evaluating"] > needed["training"])
        if kept := [part for part in ("model", "batch") if part in self.given.kept and needed["training"] > 60]:
            remedies.append(f"choose a smaller {' or '.join(kept)}")
        return UserError(
            f"--budget: {duration(self.seconds)} is too short for even {FEWEST_STEPS} steps ({parts}).",
            ", or ".join(remedies) + ".",
        )


def experiment_of(given: Given, choice: Choice, flags: Sequence[str] = (), steps: Sequence[int] = ()) -> Experiment:
    """Without `steps`, it has a length that only serves to plan a step."""
    experiment = copy.deepcopy(given.experiment)
    for key, value in choice.settings.items():
        set_key(experiment, key, value)
    if steps or not experiment.phases:
        experiment.steps = experiment.epochs = experiment.tokens = None
        if choice.phases:
            set_key(experiment, "phases", [{"name": phase.name} | phase.changes for phase in choice.phases])
        keys = [f"phases.{entry['name']}.steps" for entry in experiment.phases] or ["steps"]
        for key, length in zip(keys, steps or [10**6] * len(keys), strict=True):
            set_key(experiment, key, length)
    for flag, text in zip(flags[::2], flags[1::2], strict=True):
        apply_flag(experiment, flag.removeprefix("--"), text)
    return experiment


def _speed_of(choice: Choice) -> list[Any]:
    """Two choices that agree in this take the same time for a step."""
    return [choice.nearest.name, *map(choice.settings.get, _DECIDES_SPEED)]


def _refuse_long_durations(experiment: Experiment, plan: Plan) -> None:
    """A warmup that was meant for a longer run would take all of this one."""
    for phase, own in zip(phases_of(experiment), plan["phases"] or [plan], strict=True):
        steps = phase.experiment.steps or 0
        totals = {"steps": steps, "tokens": steps * own["tokens_per_step"], "fraction": 1}
        for key in DURATIONS:
            section, _, name = key.partition(".")
            length = Duration.parse(getattr(getattr(phase.experiment, section), name) or 0, key)
            if length.amount > totals[length.unit]:
                with phase.naming_errors():
                    raise UserError(
                        f"{key} is {length}, but the budget leaves only {count(totals[length.unit])} {length.unit}.",
                        "Give it as a fraction of the run, such as 0.05.",
                    )
