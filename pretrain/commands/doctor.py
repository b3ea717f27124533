"""Check that hosts are ready for a run. With an experiment, check its data and its output too."""

from collections.abc import Sequence

from pretrain.cluster.notes import is_supervised
from pretrain.commands.hosts import add_host_flags, hosts_of
from pretrain.experiment_files import experiment_parser, parse


def run(arguments: Sequence[str]) -> int:
    parser = experiment_parser("pretrain doctor", __doc__)
    add_host_flags(parser)
    experiment, flags = parse(parser, arguments)
    hosts = hosts_of(flags)
    from pretrain.cluster.doctor import examine, examine_together

    if is_supervised():
        return examine_together(experiment)
    return examine(experiment, hosts, flags.master_addr, flags.master_port)
