"""The flags that `launch` and `doctor` share."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import PositiveInt, restricted_number_type

from pretrain.cluster.hostfile import Host, read_hostfile

_Port = restricted_number_type("Port", int, [(">=", 1), ("<=", 65535)])


def add_host_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("Where to run")
    group.add_argument("--hostfile", type=str | None, help="Lines like `host1 slots=8`. Default: this host.")
    group.add_argument(
        "--nproc_per_node", type=PositiveInt | None, help="Ranks on each host. Default: its slots or GPUs."
    )
    group.add_argument(
        "--master_addr", type=str | None, help="The first host's address. Default: the one that ssh took."
    )
    group.add_argument("--master_port", type=_Port | None, help="Default: a free one.")


def hosts_of(flags: Namespace) -> list[Host]:
    hosts = read_hostfile(Path(flags.hostfile).expanduser()) if flags.hostfile else [Host("localhost")]
    return [Host(host.name, flags.nproc_per_node or host.slots) for host in hosts]
