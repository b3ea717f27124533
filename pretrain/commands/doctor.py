"""Check that hosts are ready for a run. With an experiment, check its data and its output too."""

import os
from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentParser

from pretrain.commands.flags import add_host_flags, command_parser, hosts_of
from pretrain.config.parsing import parse
from pretrain.rank_status import FOLDER_VARIABLE, is_supervised


def parser() -> ArgumentParser:
    made = command_parser("pretrain doctor", __doc__)
    add_host_flags(made)
    made.add_argument(
        "--train",
        action="store_true",
        help="Also train small models on the devices: check kernels, precisions, ZeRO stages and resuming, and "
        "measure the speed. It takes a few minutes, and needs no network and no corpus.",
    )
    return made


def run(arguments: Sequence[str]) -> int:
    if is_supervised():
        return _run_as_rank(arguments)
    experiment, flags = parse(parser(), arguments)
    hosts = hosts_of(flags)
    from pretrain.doctor.results import CheckResults
    from pretrain.doctor.scratch import choose_shared_folder, remove_shared_folder
    from pretrain.doctor.supervisor import check_cluster

    shared = choose_shared_folder(experiment.output) if flags.train and len(hosts) > 1 else None
    command = ["doctor", *["--train"] * flags.train, *([f"--shared={shared}"] if shared else [])]
    results = CheckResults(flags.json)
    try:
        check_cluster(command, experiment, hosts, flags.master_addr, flags.master_port, results)
    except KeyboardInterrupt:
        results.add(None, "interrupted", "the remaining checks did not run", "Run the command again.")
        results.close()
        raise
    finally:
        remove_shared_folder(shared)  # in case the ranks died
    results.close()
    return int(bool(results.failed))


def _run_as_rank(arguments: Sequence[str]) -> int:
    rank_parser = parser()
    rank_parser.add_argument("--shared")
    rank_parser.add_argument("--done", type=dict[str, bool])
    experiment, flags = parse(rank_parser, arguments)
    from pretrain import distributed
    from pretrain.distributed.timeouts import hang_seconds
    from pretrain.doctor.network_checks import network_checks
    from pretrain.doctor.rank_checks import run_checks
    from pretrain.doctor.scratch import Scratch, remove_shared_folder

    ranks = distributed.join(experiment.device, hang_seconds(experiment.hang_timeout))
    checks = network_checks(ranks, experiment.output, flags.shared)
    if flags.train:
        from pretrain.doctor.training_checks import training_checks

        folder = Path(os.environ[FOLDER_VARIABLE])  # the agent removes it, however the ranks end
        (inputs := folder / f"inputs-{ranks.rank}").mkdir()
        checks += training_checks(Scratch(ranks, inputs, flags.shared or str(folder / "runs")))
    run_checks(checks, ranks, flags.done)
    if ranks.is_main:
        remove_shared_folder(flags.shared)  # the supervisor's host may not mount it
    return 0
