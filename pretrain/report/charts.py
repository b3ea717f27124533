"""The geometry of a line chart. Its size does not grow with the length of a run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pretrain.metrics import formatting
from pretrain.report.runs import Axis, Run
from pretrain.report.scorecards import Model

WIDTH, HEIGHT = 400, 244
LEFT, RIGHT, TOP, BOTTOM = 48, 384, 18, 220
_MAX_POINTS = 80
_MAX_DOTS = 30
_LOGARITHMIC_FROM = 50
"""The ratio of the highest value to the lowest."""
_LETTER_WIDTH = 6

Tick = tuple[float, str]
Scale = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Curve:
    run: int
    line: str
    band: str
    """The range of the values that each point averages, so that spikes stay visible."""
    dots: list[tuple[float, float, str]]
    not_finite: list[float]
    is_baseline: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    curves: list[Curve]
    """One for each phase of each run, so that no point averages over a boundary."""
    boundaries: list[tuple[int, float, str]]
    """The run, the place and the name of each phase that follows another."""
    phase_names: list[Tick]
    """Those that fit above their phases, if all runs agree on them."""


def chart(runs: Sequence[Run], key: str, title: str, axis: Axis, from_zero: bool = False) -> Chart | None:
    points = {
        number: (run.along(axis, run.series[key].steps), run.series[key])
        for number, run in enumerate(runs)
        if key in run.series and (axis == "steps" or len(run.finite(axis)))
    }
    if not points:
        return None
    to_x, x_ticks, x_name = _horizontal(max(float(np.nan_to_num(x).max()) for x, _ in points.values()) or 1.0, axis)
    to_y, y_ticks, is_logarithmic = _vertical(np.concatenate([run.finite(key) for run in runs]), from_zero)
    curves = [
        _curve(number, to_x(x[series.phases == phase]), series.values[series.phases == phase], to_y, len(x))
        for number, (x, series) in points.items()
        for phase in np.unique(series.phases)
    ]
    starts = {number: _phase_starts(runs[number], axis, to_x) for number in points}
    boundaries = [(number, x, name) for number, own in starts.items() for x, name in own[1:]]
    names = _phase_names(list(starts.values()))
    return Chart(title + ", log scale" * is_logarithmic, x_name, x_ticks, y_ticks, curves, boundaries, names)


def checkpoint_chart(runs: Sequence[Sequence[Model]], task: str, title: str) -> Chart | None:
    """The scores of each run's checkpoints in a band of one standard deviation, and the score of random weights."""
    scores, baselines = {}, {}
    for number, models in enumerate(runs):
        cells = [(model.step, model.cells[task]) for model in models if math.isfinite(model.cells[task].mean)]
        if cells:
            scores[number] = np.nan_to_num([(step, cell.mean, cell.std) for step, cell in cells]).T
            if (random := models[-1].random.get(task)) and math.isfinite(random.mean):
                baselines[number] = random.mean
    if not scores:
        return None
    outlines = {number: np.append(mean + std, (mean - std)[::-1]) for number, (_, mean, std) in scores.items()}
    to_x, x_ticks, x_name = _horizontal(max(steps[-1] for steps, _, _ in scores.values()) or 1.0, "steps")
    to_y, y_ticks, _ = _vertical(np.concatenate([*outlines.values(), list(baselines.values())]), may_be_log=False)
    curves = []
    for number, (steps, means, _) in scores.items():
        band = _joined(to_x(np.append(steps, steps[::-1])), to_y(outlines[number]))
        curves.append(replace(_curve(number, to_x(steps), means, to_y, len(steps)), band=band))
    for number, mean in baselines.items():
        curves.append(Curve(number, _joined(np.array([LEFT, RIGHT]), to_y(np.full(2, mean))), "", [], [], True))
    return Chart(title, x_name, x_ticks, y_ticks, curves, [], [])


def _phase_starts(run: Run, axis: Axis, to_x: Scale) -> list[Tick]:
    starts = run.phase_starts() if run.has_phases else {}
    places = to_x(run.along(axis, np.array(list(starts.values()), float))).tolist()
    return [(x, str(run.phases[number].name)) for x, number in zip(places, starts, strict=True) if x < RIGHT]


def _phase_names(starts_by_run: Sequence[list[Tick]]) -> list[Tick]:
    longest = max(starts_by_run, key=len)
    for starts in starts_by_run:
        pairs = zip(starts, longest, strict=False)  # a run may not have got as far
        if not starts or any(name != other or abs(x - place) > _LETTER_WIDTH for (x, name), (place, other) in pairs):
            return []
    ends = [*(x for x, _ in longest[1:]), WIDTH]
    return [(x, name) for (x, name), end in zip(longest, ends, strict=True) if _LETTER_WIDTH * len(name) <= end - x]


def _horizontal(longest: float, axis: Axis) -> tuple[Scale, list[Tick], str]:
    unit, name = formatting.time_unit(longest) if axis == "seconds" else (1, axis)
    marks = _round_values(0, longest / unit, min_step=0 if axis == "seconds" else 1)

    def to_x(x: np.ndarray) -> np.ndarray:
        return np.round(LEFT + (RIGHT - LEFT) * x / longest, 1)

    return to_x, [(float(to_x(np.array(mark * unit))), _label(mark)) for mark in marks if mark * unit <= longest], name


def _vertical(values: np.ndarray, from_zero: bool = False, may_be_log: bool = True) -> tuple[Scale, list[Tick], bool]:
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    is_logarithmic = may_be_log and not from_zero and low > 0 and high / low > _LOGARITHMIC_FROM
    if is_logarithmic:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        marks, ends = [10.0**power for power in powers[:: 1 + len(powers) // 8]], (powers[0], powers[-1])
    else:
        low = min(low, 0) if from_zero else low
        marks = _round_values(low, high if high - low > 1e-9 * abs(high) else low + (abs(low) / 10 or 1))

    def to_y(y: np.ndarray) -> np.ndarray:
        bottom, top = ends if is_logarithmic else (marks[0], marks[-1])
        fraction = ((np.log10(y) if is_logarithmic else y) - bottom) / (top - bottom)
        return np.round(BOTTOM - (BOTTOM - TOP) * fraction, 1)

    return to_y, [(float(to_y(np.array(mark))), _label(mark)) for mark in marks], is_logarithmic


def _round_values(low: float, high: float, min_step: float = 0) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, which enclose the range."""
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = max(min_step, next(power * n for n in (1, 2, 5, 10) if 6 * power * n >= (high - low) * (1 - 1e-9)))
    return [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _label(value: float) -> str:
    if 1000 <= abs(value) < 1e15:
        return formatting.count(value)
    return f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-") if 0 < abs(value) < 1e-3 else f"{value:.5g}"


def _curve(run: int, x: np.ndarray, values: np.ndarray, to_y: Scale, points_of_run: int) -> Curve:
    not_finite = np.unique(x[np.isnan(values)] // 4 * 4).tolist()
    x, values = x[~np.isnan(values)], values[~np.isnan(values)]
    if len(x) <= _MAX_POINTS:
        y = to_y(values)
        dots = [(a, b, f"{value:.5g}") for a, b, value in zip(x.tolist(), y.tolist(), values, strict=True)]
        return Curve(run, _joined(x, y), "", dots if points_of_run <= _MAX_DOTS or len(x) == 1 else [], not_finite)
    firsts = np.arange(_MAX_POINTS) * len(x) // _MAX_POINTS
    x, mean = (np.add.reduceat(row, firsts) / np.diff(firsts, append=len(row)) for row in (x, values))
    outline = np.concatenate([np.maximum.reduceat(values, firsts), np.minimum.reduceat(values, firsts)[::-1]])
    return Curve(run, _joined(x, to_y(mean)), _joined(np.concatenate([x, x[::-1]]), to_y(outline)), [], not_finite)


def _joined(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True))
