"""Write a model's prediction for each record of a file. The model's head decides the task."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from jsonargparse import ArgumentParser
from jsonargparse.typing import PositiveInt

from pretrain.commands.flags import PlainParser, model_parser, over_inherited, parse_with_model
from pretrain.commands.printing import as_json
from pretrain.config.experiment import AUTO
from pretrain.errors import UserError
from pretrain.storage.text import printable

_USAGE = "pretrain predict MODEL --data FILE --output predictions.jsonl"


def parser() -> ArgumentParser:
    result = model_parser("pretrain predict", __doc__, "A run, a checkpoint, a folder or a hub id.")
    result.usage = f"{_USAGE} [--config FILE]... [--KEY VALUE]..."
    result.add_argument("--id_column", help="The column that is copied to each prediction as id. Default: detected.")
    result.add_argument(
        "--top_k",
        type=PositiveInt | None,
        help="Give only this many of the likeliest classes, or tokens for a mask. Default: all classes, or 5 tokens.",
    )
    return result


def run(arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        parser().parse_args(["--help"])
    files, arguments = _files_parser().parse_known_args(arguments)
    if len(files.data) > 1:
        problem = f"--data has {len(files.data):,} values, such as {printable(files.data[1])}, but takes one file."
        raise UserError(problem, f"For each file, run `{_USAGE}`.")
    experiment, flags = parse_with_model(parser(), arguments)
    from pretrain.distributed.placement import is_first_rank  # it imports torch, which --help must not
    from pretrain.evaluation.inheritance import inherit_from_run
    from pretrain.prediction.run import Request, predict

    inherit_from_run(
        experiment, experiment.objective.name == AUTO, over_inherited(parser, arguments), reads_train=False
    )
    request = Request(files.data[0], files.output, flags.id_column, flags.top_k and int(flags.top_k))
    with redirect_stdout(sys.stderr):  # DeepSpeed may print
        summary, _ = predict(experiment, request, finds_objective=experiment.objective.name == AUTO)
    if is_first_rank():
        print(as_json(summary) if files.json else f"Wrote {summary['records']:,} predictions to {files.output}")
    return 0


def _files_parser() -> PlainParser:
    """In an experiment, `data` is a section and `output` a run's folder, so these two flags are taken out first."""
    result = PlainParser(_USAGE, __doc__)
    result.add_argument("--data", required=True, nargs="+", action="extend")  # a shell expands a glob
    result.add_argument("--output", required=True)
    return result
