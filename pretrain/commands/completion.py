"""Print a script that completes commands, flags and values. In bash: source <(pretrain completion)"""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from pretrain.commands import COMMANDS, command_module
from pretrain.config.parsing import experiment_parser


def parser() -> ArgumentParser:
    return ArgumentParser(prog="pretrain completion", description=__doc__)


def run(arguments: Sequence[str]) -> int:
    parser().parse_args(list(arguments))
    root = experiment_parser("pretrain")  # without a command, the flags are those of train
    commands = root.add_subcommands(required=False)
    for name, purpose in COMMANDS.items():
        command = command_module(name).parser()
        if not isinstance(command, ArgumentParser):  # a PlainParser
            command = ArgumentParser(parents=[command], add_help=False)
        commands.add_subcommand(name, command, help=purpose)
    print(root.get_completion_script("shtab-bash"))
    print("compopt -o default pretrain")  # where nothing else fits, file names do
    return 0
