"""Running a job on a list of hosts, again after a failure if so asked."""

import time
from collections.abc import Sequence
from contextlib import closing

import torch

from pretrain.cluster.agent_links import AgentLinks
from pretrain.cluster.attempt import Attempt, Layout, say
from pretrain.cluster.hostfile import Host
from pretrain.cluster.rank_logs import RankLogs
from pretrain.config.experiment import Experiment
from pretrain.config.validation import validate
from pretrain.distributed.placement import Placement
from pretrain.errors import INTERRUPTED, RunFailed, UserError
from pretrain.training.stop_requests import StopRequests

_SECONDS_TO_RECOVER = 60


def launch(
    command: Sequence[str],
    experiment: Experiment,
    hosts: Sequence[Host],
    restarts: int = 0,
    address: str | None = None,
    port: int | None = None,
    layout: Layout | None = None,
) -> int:
    """The job's exit status. With a `layout`, the hosts are just a part of the job."""
    validate(experiment)
    stop = StopRequests(deadline=None)
    for restart in range(restarts + 1):
        with closing(AgentLinks(hosts, wants_gpus=experiment.device != "cpu")) as links:
            answering = [link for link in links.all if link.ready]
            absent = [link for link in links.all if not link.ready]
            problem = "\n".join(f"{link.host.name} does not answer: {link.last_words}" for link in absent[:8])
            if absent and not (restart and answering):
                raise (RunFailed if restart else UserError)(problem, absent[0].remedy)
            if restart:
                names = ", ".join(link.host.name for link in answering)
                say(f"{problem}\nRestart {restart} of {restarts}, on {names}".strip())
            # A named address belongs to the first host.
            own = layout or Layout.of(answering, address if links.all[0].ready else None, port)
            with stop.listening():
                attempt = Attempt(links, answering, own, RankLogs(experiment))
                status = attempt.run(command, experiment, stop)
        # Settings that have worked once are not wrong now: a store or a host is not back yet.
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
    layout = Layout([slots] * node.size, node.address, node.port, first_node=node.rank)
    return launch(command, experiment, [Host("localhost", slots)], restarts, layout=layout)
