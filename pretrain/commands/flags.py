"""The parsers and flags that several commands share."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import NonNegativeInt, PositiveInt, restricted_number_type

from pretrain.cluster.hostfile import Host, read_hostfile
from pretrain.config.experiment import AUTO, Experiment
from pretrain.config.limits import MOST_RANKS_PER_HOST, too_large
from pretrain.config.parsing import experiment_parser, parse
from pretrain.errors import UserError
from pretrain.storage.text import printable

_Port = restricted_number_type("Port", int, [(">=", 1), ("<=", 65535)])


class PlainParser(argparse.ArgumentParser):
    """For a command that takes no experiment."""

    def __init__(self, usage: str, description: str | None) -> None:
        super().__init__(" ".join(usage.split()[:2]), usage, description, allow_abbrev=False)
        self.add_argument("--json", action="store_true", help="Print one JSON object.")

    def error(self, message: str) -> NoReturn:
        raise UserError(printable(message), f"Write `{self.usage}`, or see `{self.prog} --help`.")


def command_parser(program: str, description: str | None) -> ArgumentParser:
    """For a command that takes an experiment and prints results."""
    parser = experiment_parser(program, description)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    return parser


def model_parser(program: str, description: str | None, model_help: str) -> ArgumentParser:
    parser = command_parser(program, description)
    parser.usage = f"{program} MODEL [--config FILE]... [--KEY VALUE]..."
    parser.add_argument("source", nargs="?", metavar="MODEL", help=f"{model_help} Default: model.name.")
    parser.set_defaults({"objective.name": AUTO})
    return parser


def parse_with_model(parser: ArgumentParser, arguments: Sequence[str]) -> tuple[Experiment, Namespace]:
    experiment, flags = parse(parser, arguments)
    experiment.model.name = flags.source or experiment.model.name
    if not experiment.model.name:
        raise UserError("No model is named.", f"Write `{parser.prog} MODEL`: a run, checkpoint, folder or hub id.")
    return experiment, flags


def over_inherited(
    parser: Callable[[], ArgumentParser], arguments: Sequence[str]
) -> Callable[[dict[str, Any]], Experiment]:
    """For `inherit_from_run`: it parses the arguments again, with a run's settings as the defaults."""

    def layered(inherited: dict[str, Any]) -> Experiment:
        layers = parser()
        layers.set_defaults(inherited)
        return parse(layers, arguments)[0]

    return layered


def add_workers_flag(parser: ArgumentParser, default: str) -> None:
    purpose = "How many processes take one run at a time. 0: this process takes them in turn."
    parser.add_argument("--workers", type=NonNegativeInt | None, help=f"{purpose} {default}")


def workers_of(flags: Namespace) -> int | None:
    if (flags.workers or 0) > MOST_RANKS_PER_HOST:
        raise too_large("--workers", flags.workers, MOST_RANKS_PER_HOST)
    return None if flags.workers is None else int(flags.workers)


def add_host_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("Where to run").add_argument
    add("--hostfile", type=str | None, help="Lines like `host1 slots=8`. Default: this host.")
    add("--nproc_per_node", type=PositiveInt | None, help="Ranks on each host. Default: its slots or GPUs.")
    add("--master_addr", type=str | None, help="The first host's address. Default: the one that ssh used.")
    add("--master_port", type=_Port | None, help="Default: a free port.")


def hosts_of(flags: Namespace) -> list[Host]:
    hosts = read_hostfile(Path(flags.hostfile).expanduser()) if flags.hostfile else [Host("localhost")]
    hosts = [Host(host.name, flags.nproc_per_node or host.slots) for host in hosts]
    if (most := max(host.slots or 0 for host in hosts)) > MOST_RANKS_PER_HOST:
        raise too_large(
            "--nproc_per_node" if flags.nproc_per_node else f"{flags.hostfile}: slots", most, MOST_RANKS_PER_HOST
        )
    return hosts
