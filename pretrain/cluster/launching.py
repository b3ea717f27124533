"""Running a job on a list of hosts, and restarting it after a failure if asked to."""

import time
from collections.abc import Sequence
from contextlib import closing

import torch

from pretrain.cluster.agent_links import AgentLinks
from pretrain.cluster.attempt import Attempt, JobLayout
from pretrain.cluster.hostfile import Host
from pretrain.cluster.rank_logs import RankLogs
from pretrain.config.experiment import Experiment
from pretrain.config.validation import validate
from pretrain.distributed.placement import Placement
from pretrain.errors import INTERRUPTED, RunFailed, UserError, echo
from pretrain.training.stop_requests import StopRequests

_SECONDS_TO_RECOVER = 60


def launch(
    command: Sequence[str],
    experiment: Experiment,
    hosts: Sequence[Host],
    restarts: int = 0,
    address: str | None = None,
    port: int | None = None,
    layout: JobLayout | None = None,
) -> int:
    """The job's exit status. With a `layout`, the hosts are just a part of the job."""
    validate(experiment)
    stop = StopRequests(deadline=None)
    for restart in range(restarts + 1):
        with closing(AgentLinks(hosts, wants_gpus=experiment.device != "cpu")) as links:
            absent = [link for link in links.all if not link.info]
            problem = "\n".join(f"{link.host.name} does not answer: {link.last_output}" for link in absent[:8])
            if absent and not (restart and links.answering):
                raise (RunFailed if restart else UserError)(problem, absent[0].remedy)
            if restart:
                names = ", ".join(link.host.name for link in links.answering)
                echo(f"{problem}\nRestart {restart} of {restarts}, on {names}".strip())
            # The given address is the first host's, so it is useless if that host is gone.
            job = layout or JobLayout.of(links.answering, address if links.all[0].info else None, port)
            with stop.listening(), closing(RankLogs(experiment)) as logs:
                status, cause = Attempt(links, job, logs.write).run(command, experiment, stop)
        if cause:
            echo(f"Error: {cause}\nThe ranks' logs are in {logs.location}.", is_error=True)
        # After a restart the settings are known to work, so a user error means that a store or a host is still down.
        is_mistake = status == UserError.exit_status and not restart
        if status in (0, INTERRUPTED) or is_mistake or stop.reason:
            break
        if status == UserError.exit_status and restart < restarts:
            time.sleep(_SECONDS_TO_RECOVER)
    return status


def launch_node(
    command: Sequence[str], experiment: Experiment, node: Placement, slots: int | None, restarts: int = 0
) -> int:
    """Start this node's ranks, in a job whose platform does the same on every other node."""
    slots = slots or (experiment.device != "cpu" and torch.cuda.device_count()) or 1
    layout = JobLayout([slots] * node.size, node.address, node.port, first_node=node.rank)
    return launch(command, experiment, [Host("localhost", slots)], restarts, layout=layout)
