"""Check that hosts are ready for a run. With an experiment, check its data and its output too."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from pretrain.cluster.rank_status import is_supervised
from pretrain.commands.hosts import add_host_flags, hosts_of
from pretrain.config.parsing import experiment_parser, parse


def parser() -> ArgumentParser:
    made = experiment_parser("pretrain doctor", __doc__)
    add_host_flags(made)
    made.add_argument(
        "--train",
        action="store_true",
        help="Also train small models on the devices: check kernels, precisions, ZeRO stages and resuming, and "
        "measure the speed. It takes a few minutes, and needs no network and no corpus.",
    )
    made.add_argument("--json", action="store_true", help="Print one JSON object.")
    return made


def run(arguments: Sequence[str]) -> int:
    if is_supervised():
        return _run_as_rank(arguments)
    experiment, flags = parse(parser(), arguments)
    hosts = hosts_of(flags)
    from pretrain.doctor.cluster_checks import examine
    from pretrain.doctor.report import Report
    from pretrain.doctor.shared_folder import choose_shared_folder, remove_shared_folder

    shared = choose_shared_folder(experiment.output) if flags.train and len(hosts) > 1 else None
    command = ["doctor", *["--train"] * flags.train, *([f"--shared={shared}"] if shared else [])]
    report = Report(flags.json)
    try:
        examine(command, experiment, hosts, flags.master_addr, flags.master_port, report)
    except KeyboardInterrupt:
        report.add(None, "interrupted", "the remaining checks did not run", "Run the command again.")
        report.close()
        raise
    finally:
        remove_shared_folder(shared)  # ranks that died could not
    report.close()
    return int(bool(report.failed))


def _run_as_rank(arguments: Sequence[str]) -> int:
    own = parser()
    own.add_argument("--shared")
    own.add_argument("--done", type=dict[str, bool])
    experiment, flags = parse(own, arguments)
    from pretrain import distributed
    from pretrain.distributed.timeouts import hang_seconds
    from pretrain.doctor.cluster_checks import connection_checks
    from pretrain.doctor.joint_checks import run_checks

    ranks = distributed.join(experiment.device, hang_seconds(experiment.hang_timeout))
    checks = connection_checks(ranks, experiment.output, flags.shared)
    if flags.train:
        from pretrain.doctor.checklist import run_with_training_checks

        run_with_training_checks(checks, ranks, flags.shared, flags.done)
    else:
        run_checks(checks, ranks, flags.done)
    return 0
