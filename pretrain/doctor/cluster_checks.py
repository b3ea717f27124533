"""Checking each host by itself, and then all of them together."""

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from pretrain import distributed
from pretrain.cluster.agent_links import AgentLink, AgentLinks
from pretrain.cluster.attempt import say
from pretrain.cluster.hostfile import Host
from pretrain.config.experiment import Experiment
from pretrain.config.parsing import dump_experiment
from pretrain.doctor.joint_checks import JointCheck, supervise
from pretrain.doctor.report import Outcome, Report
from pretrain.errors import PretrainError
from pretrain.runs.mount_checks import check_output_mount
from pretrain.storage.mirror import RemoteFolder
from pretrain.storage.remote import is_url

ALL_REDUCE, SHARED_FOLDER = "all-reduce", "shared folder"

_MEBIBYTES = {"cpu": 16, "cuda": 512}
_ROUNDS = 5
_PATIENCE = "60 seconds"
_CHECK_THE_NETWORK = (
    "Open the firewall between the hosts, and name the interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. "
    "With NCCL_DEBUG=WARN, NCCL tells more."
)


def examine(
    command: Sequence[str],
    experiment: Experiment,
    hosts: Sequence[Host],
    address: str | None,
    port: int | None,
    report: Report,
) -> None:
    """`command` is what the ranks run, once each host is fit to start them."""
    with closing(AgentLinks(hosts, experiment.device != "cpu", inspect=dump_experiment(experiment))) as links:
        answering = [link for link in links.all if link.ready]
        for link in links.all:
            _report(link, answering[0] if answering else link, report)
        if not report.failed - {"data", "output"}:
            supervise(command, replace(experiment, hang_timeout=_PATIENCE), links, address, port, report)
        elif not report.as_json:
            say("The checks of all hosts together are left out until these are fixed.")


def connection_checks(ranks: distributed.Ranks, output: str | None, shared: str | None) -> list[JointCheck]:
    """`shared` is a folder that later checks need on all hosts."""
    checks = [JointCheck("network", lambda: _routes(ranks), _CHECK_THE_NETWORK)]
    if output:
        checks += [JointCheck("output", lambda: _shared_output(output, ranks), "Choose an output that all can write.")]
    if shared:
        remedy = "Checkpoints of several hosts need a folder or a URL that all can write: name one with --output."

        def shared_folder() -> Outcome:
            finding, fault = _shared_output(shared, ranks)
            return finding, fault and f"{fault} {remedy}"

        checks += [JointCheck(SHARED_FOLDER, shared_folder, remedy)]
    return [*checks, JointCheck(ALL_REDUCE, lambda: _all_reduce(ranks), _CHECK_THE_NETWORK)]


def _routes(ranks: distributed.Ranks) -> Outcome:
    routes = dict(zip(ranks.hosts, ranks.gather(os.environ.get("GLOO_SOCKET_IFNAME", "?")), strict=True))
    return ", ".join(f"{host} over {name}" for host, name in routes.items()), ""


def _report(link: AgentLink, first: AgentLink, report: Report) -> None:
    if not link.ready or not first.ready:
        report.add(link.host.name, "reachable", link.last_words, link.remedy)
        return
    facts, reference = link.ready["facts"], first.ready["facts"]
    versions = ", ".join(f"{name.split()[-1]} {value}" for name, value in facts["installation"].items())
    odd = [name for name, value in facts["installation"].items() if value != reference["installation"].get(name)]
    findings = {
        "reachable": ("here" if link.host.is_local else f"over ssh, at {link.ready['address']}", ""),
        "versions": (
            versions,
            f"Install what {first.host.name} has: it differs in {' and '.join(odd)}." if odd else "",
        ),
        **facts["findings"],
    }
    if facts["gpus"] and (link.host.slots or 0) > facts["gpus"]:
        findings["devices"] = findings["devices"][0], f"The hostfile gives it {link.host.slots} slots: lower that."
    elif bool(facts["gpus"]) != bool(reference["gpus"]):
        findings["devices"] = findings["devices"][0], "Only some hosts have GPUs: leave the others out."
    own, theirs = findings.get("data"), reference["findings"].get("data")
    if own and not own[1] and not theirs[1] and own != theirs:
        findings["data"] = own[0], f"{first.host.name} sees {theirs[0]}: give every host the same files."
    for name, finding in findings.items():
        report.add(link.host.name, name, *finding)


def _shared_output(output: str, ranks: distributed.Ranks) -> tuple[str, str]:
    if is_url(output):
        return _shared_url(output, ranks)
    try:
        check_output_mount(Path(output).expanduser(), ranks)
    except PretrainError as error:
        return error.problem, error.remedy
    return "all ranks see one folder, and its locks", ""


def _shared_url(output: str, ranks: distributed.Ranks) -> tuple[str, str]:
    name = ranks.gather(f".doctor.{uuid.uuid4().hex}.partial")[0]
    with ranks.together():
        folder = RemoteFolder(output)
        if ranks.is_main:
            folder.write(name, b"here")
    with ranks.together():
        sees = folder.read(name) is not None
    seen = ranks.gather(sees)
    if ranks.is_main:
        folder.remove([name])
    if blind := [rank for rank, sees in enumerate(seen) if not sees]:
        return f"{folder.url} is another place for {ranks.name(blind)}", "Give every host the same endpoint."
    return "all ranks see one folder", ""


def _all_reduce(ranks: distributed.Ranks) -> Outcome:
    tensor = torch.empty(_MEBIBYTES[ranks.device.type] << 18, device=ranks.device)
    times, is_right = [], True
    for _ in range(_ROUNDS):
        tensor.fill_(ranks.rank + 1).sum().item()  # waits for the device
        ranks.sum([0])
        began = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()
        times.append(time.perf_counter() - began)
        is_right &= bool((tensor == ranks.size * (ranks.size + 1) // 2).all())
    if wrong := [rank for rank, right in enumerate(ranks.gather(is_right)) if not right]:
        return f"wrong sums for {ranks.name(wrong)}", "A device or a link is faulty: leave that host out."
    if ranks.size == 1:
        return "one rank, so nothing travels", ""
    # As nccl-tests counts it: the bytes that cross each rank's link in a ring.
    bandwidth = 2 * (ranks.size - 1) / ranks.size * tensor.nbytes / min(times) / 1e9
    return f"{tensor.nbytes >> 20} MiB over {ranks.size} ranks, bus bandwidth {bandwidth:.2f} GB/s", ""
