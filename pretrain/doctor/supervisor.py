"""The doctor's own process: it compares the hosts, and then starts ranks for the checks that need them.

After an exception, the other ranks may be inside a collective and a GPU may be unusable. So a check that crashes ends
the ranks, and the supervisor starts new ones for the remaining checks.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from pretrain.cluster.agent_links import AgentLink, AgentLinks
from pretrain.cluster.attempt import Attempt, JobLayout
from pretrain.cluster.hostfile import Host
from pretrain.config.experiment import Experiment
from pretrain.config.parsing import dump_experiment
from pretrain.doctor.results import CheckResults
from pretrain.errors import echo
from pretrain.training.stop_requests import StopRequests

_STARTUP_REMEDY = "Every host must be able to import torch and deepspeed, and to reach the others on any TCP port."


def check_cluster(
    command: Sequence[str],
    experiment: Experiment,
    hosts: Sequence[Host],
    address: str | None,
    port: int | None,
    results: CheckResults,
) -> None:
    """`command` is what the ranks run if every host can start them. It must call `run_checks`."""
    started: dict[str, str] = {}  # the remedy for each check, in case it never finishes
    done: dict[str, bool] = {}
    impatient = replace(experiment, hang_timeout="60 seconds")

    def record(message: dict[str, str]) -> None:
        if "finding" in message:
            done[message["check"]] = not message["remedy"]
            results.add(None, **message)
        else:
            started[message["check"]] = message["remedy"]

    links = AgentLinks(hosts, experiment.device != "cpu", inspect=dump_experiment(experiment))
    try:
        for link in links.all:
            _check_host(link, next(iter(links.answering), link), results)
        if results.failed - {"data", "output"}:
            return echo("The checks of all hosts together are skipped until these are fixed.", is_error=results.as_json)
        while not (absent := [link for link in links.all if not link.info]):
            layout, done_before = JobLayout.of(links.all, address, port), len(done)
            attempt = Attempt(links, layout, on_message=record)
            status, cause = attempt.run([*command, f"--done={json.dumps(done)}"], impatient, StopRequests(None))
            if not status:
                return None
            cause = cause or "the ranks were stopped by a signal"
            if unfinished := next((name for name in started if name not in done), None):
                record({"check": unfinished, "finding": cause, "remedy": started[unfinished]})
            else:
                results.add(None, "ranks", cause, _STARTUP_REMEDY)
            if len(done) == done_before:  # another attempt would get no further
                return None
            links = AgentLinks([Host(h.name, slots) for h, slots in zip(hosts, layout.slots, strict=True)], False)
        _check_host(absent[0], absent[0], results)
    finally:
        links.close()


def _check_host(link: AgentLink, first: AgentLink, results: CheckResults) -> None:
    """Add what the host's agent found, and how the host differs from the first one."""
    if not link.info:
        return results.add(link.host.name, "reachable", link.last_output, link.remedy)
    facts, reference = link.info["facts"], first.info["facts"]
    versions = ", ".join(f"{name.split()[-1]} {value}" for name, value in facts["installation"].items())
    odd = [name for name, value in facts["installation"].items() if value != reference["installation"].get(name)]
    findings = {
        "reachable": ("here" if link.host.is_local else f"over ssh, at {link.info['address']}", ""),
        "versions": (versions, f"Install what {first.host.name} has: it differs in {' and '.join(odd)}." * bool(odd)),
        **facts["findings"],
    }
    if facts["gpus"] and (link.host.slots or 0) > facts["gpus"]:
        findings["devices"] = findings["devices"][0], f"The hostfile gives it {link.host.slots} slots: lower that."
    elif bool(facts["gpus"]) != bool(reference["gpus"]):
        findings["devices"] = findings["devices"][0], "Only some hosts have GPUs: leave the others out."
    ours, theirs = findings.get("data"), reference["findings"].get("data")
    if ours and not ours[1] and not theirs[1] and ours != theirs:
        findings["data"] = ours[0], f"{first.host.name} sees {theirs[0]}: give every host the same files."
    for name, finding in findings.items():
        results.add(link.host.name, name, *finding)
