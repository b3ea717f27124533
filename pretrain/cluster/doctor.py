"""Checking each host by itself, and then all of them together."""

import json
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
from pretrain.cluster.attempt import Attempt, Layout, say
from pretrain.cluster.hostfile import Host
from pretrain.cluster.links import Link, Links
from pretrain.cluster.rank_logs import RankLogs
from pretrain.config import Experiment
from pretrain.distributed.timeouts import hang_seconds
from pretrain.distributed.watchdog import watched
from pretrain.errors import PretrainError, redact
from pretrain.experiment_files import dump_experiment
from pretrain.storage.mirror import RemoteFolder
from pretrain.storage.remote import is_url
from pretrain.training.mounts import check_output_mount
from pretrain.training.stopping import StopRequests

_MEBIBYTES = {"cpu": 16, "cuda": 512}
_ROUNDS = 5
_PATIENCE = "60 seconds"


def examine(experiment: Experiment, hosts: Sequence[Host], address: str | None, port: int | None, as_json: bool) -> int:
    with closing(Links(hosts, experiment.device != "cpu", inspect=dump_experiment(experiment))) as links:
        answering = [link for link in links.all if link.ready]
        results = [_report(link, answering[0] if answering else link, as_json) for link in links.all]
        if not all(results):
            say("The all-reduce is left out until these are mended.")
            return 1
        say("all hosts")
        logs = RankLogs(replace(experiment, output=None))
        attempt = Attempt(links, answering, Layout.of(answering, address, port), logs)
        command = ["doctor", "--json"] if as_json else ["doctor"]
        return min(1, attempt.run(command, replace(experiment, hang_timeout=_PATIENCE), StopRequests(None)))


def examine_together(experiment: Experiment, as_json: bool) -> int:
    """Runs on every rank."""
    patience = hang_seconds(experiment.hang_timeout)
    ranks = distributed.join(experiment.device, patience)
    with watched(ranks, patience, lambda _: None):
        ranks.pulse.is_watched = True
        routes = dict(zip(ranks.hosts, ranks.gather(os.environ.get("GLOO_SOCKET_IFNAME", "?")), strict=True))
        findings = {"network": (", ".join(f"{host} over {name}" for host, name in routes.items()), "")}
        if experiment.output:
            findings["output"] = _shared_output(experiment.output, ranks)
        findings["all-reduce"] = _all_reduce(ranks)
    for name, finding in findings.items() if ranks.is_main else ():
        _print(None, name, *finding, as_json)
    return int(any(remedy for _, remedy in findings.values()))


def _report(link: Link, first: Link, as_json: bool) -> bool:
    say(link.host.name)
    if not link.ready or not first.ready:
        _print(link.host.name, "reachable", link.last_words, link.remedy, as_json)
        return False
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
        _print(link.host.name, name, finding[0], finding[1], as_json)
    return not any(remedy for _, remedy in findings.values())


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


def _all_reduce(ranks: distributed.Ranks) -> tuple[str, str]:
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


def _print(host: str | None, check: str, finding: str, remedy: str, as_json: bool) -> None:
    if as_json:
        entry = {"host": host, "check": check, "ok": not remedy, "finding": redact(finding), "remedy": redact(remedy)}
        print(json.dumps(entry).replace("/", "\\/"), flush=True)  # so that relaying redacts no URL twice
        return
    say(f"  {'FAILED' if remedy else 'ok':<7}{check:<12}{finding}" + (f"\n{'':<21}{remedy}" if remedy else ""))
