"""Train a model, or resume its run."""

from collections.abc import Sequence

from pretrain import api
from pretrain.commands import INTERRUPTED
from pretrain.experiment_files import experiment_parser, parse


def run(arguments: Sequence[str]) -> int:
    experiment, _ = parse(experiment_parser("pretrain train", __doc__), arguments)
    return 0 if api.train(experiment).finished else INTERRUPTED
