"""Learn a tokenizer from data.train, and save it as a folder that transformers loads."""

from collections.abc import Sequence
from pathlib import Path

from pretrain.experiment_files import experiment_parser, parse


def run(arguments: Sequence[str]) -> int:
    parser = experiment_parser("pretrain tokenizer", __doc__)
    parser.add_argument("--to", default="tokenizer", help="The folder to write.")
    experiment, flags = parse(parser, arguments)
    from pretrain.tools.tokenizer import save_learnt_tokenizer  # it imports torch, which --help must not

    save_learnt_tokenizer(experiment, Path(flags.to).expanduser())
    return 0
