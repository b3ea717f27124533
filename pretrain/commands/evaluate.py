"""Score a run, a checkpoint or any stock model on held-out text."""

from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentParser
from jsonargparse.typing import NonNegativeInt

from pretrain.commands.printing import FOUND, as_json, as_table, model_parser, parse_with_model
from pretrain.config.experiment import Experiment
from pretrain.config.parsing import load_experiment, parse
from pretrain.errors import UserError
from pretrain.runs.files import CONFIG, run_of


def parser() -> ArgumentParser:
    result = model_parser("pretrain evaluate", __doc__, "A run, a checkpoint, a folder or a hub id.")
    result.add_argument(
        "--sample_bytes",
        type=NonNegativeInt,
        default=20_000,
        help="The text of each set that is masked a token at a time, for pseudo-perplexity. 0: none.",
    )
    return result


def run(arguments: Sequence[str]) -> int:
    experiment, flags = parse_with_model(parser(), arguments)
    if (folder := run_of(str(experiment.model.name))) and (folder / CONFIG).is_file():
        _follow_run(experiment, folder / CONFIG, arguments)
    from pretrain import distributed  # it imports torch, which --help must not
    from pretrain.evaluation.standalone import evaluate

    sets = evaluate(experiment, int(flags.sample_bytes), finds_objective=experiment.objective.name == FOUND)
    if distributed.join(experiment.device).is_main:
        print(as_json(sets.get("") or {"sets": sets}) if flags.json else as_table(sets) + _notes(list(sets.values())))
    return 0


def _follow_run(experiment: Experiment, config: Path, arguments: Sequence[str]) -> None:
    """The run's data and objective lie beneath the flags."""
    trained = load_experiment(config).objective.name
    if experiment.objective.name == FOUND and ("." in trained or ":" in trained):
        raise UserError(
            f"{config} names the objective {trained}, which is code to import.",
            f"If you trust it, add `--objective.name {trained}`.",
        )
    layered, _ = parse(parser(), ["--config", str(config), *arguments])
    experiment.data, experiment.objective = layered.data, layered.objective
    experiment.tokenizer.target = layered.tokenizer.target


def _notes(sets: Sequence[dict[str, float]]) -> str:
    notes = []
    if any("pseudo_perplexity" in figures and "bits_per_byte" not in figures for figures in sets):
        notes.append("A figure per byte needs the text itself: name files of text in --data.eval.")
    if any(figures.get("unknown_share") or figures.get("altered_share") for figures in sets):
        notes.append("bits_per_byte includes 8 bits for each byte that is unknown, lower-cased or otherwise altered.")
    return "\n\n" + "\n".join(notes) if notes else ""
