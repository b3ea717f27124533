import os
import queue
import re
import signal
from unittest import mock

import pytest

from pretrain import RunFailed, UserError
from pretrain.cluster import agent_links
from pretrain.cluster.agent_links import forwarded_variables
from pretrain.cluster.attempt import Attempt, JobLayout
from pretrain.cluster.cloud import read_cloud_start
from pretrain.cluster.hostfile import Host, read_hostfile
from pretrain.config.experiment import Experiment
from pretrain.main import main
from pretrain.rank_status import FOLDER_VARIABLE, LostContact, RankUnresponsive, first_report, report_exit
from pretrain.training.stop_requests import StopRequests
from tests.support.hosts import SYSTEM_PATH, Started, require
from tests.support.processes import BIN, run, steps_logged
from tests.support.workspace import ROOT, snapshot


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_as_people_write_it(tmp_path, encoding):
    (tmp_path / "hosts").write_text("# ours\r\n\r\n  a.b\tslots = 8  # big\r\nme@10.0.0.2", encoding=encoding)
    assert read_hostfile(tmp_path / "hosts") == [Host("a.b", 8), Host("me@10.0.0.2", None)]
    assert len(read_hostfile(ROOT / "launch/hosts.example")) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a slots=1\nb slot=8", "line 2: cannot read 'b slot=8'"),
        ("a slots=0", "line 1"),
        ("-oProxyCommand=x slots=1", "line 1"),
        ("a;b slots=1", "line 1"),
        ("a slots=1\na slots=1", "line 2: a is listed twice"),
        ("# none", "lists no host"),
    ],
)
def test_a_malformed_hostfile_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(UserError, match=message):
        read_hostfile(tmp_path / "hosts")


def test_only_the_libraries_variables_are_forwarded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("NCCL_DEBUG", "AWS_SECRET_ACCESS_KEY", "CUDA_VISIBLE_DEVICES", "DISPLAY"):
        monkeypatch.setenv(name, "here")
    (tmp_path / ".deepspeed_env").write_text('export NCCL_DEBUG="a=b"\n')
    forwarded = forwarded_variables()
    assert (forwarded["NCCL_DEBUG"], forwarded["AWS_SECRET_ACCESS_KEY"]) == ("a=b", "here")
    assert not forwarded.keys() & {"CUDA_VISIBLE_DEVICES", "DISPLAY"}


def test_trackers_get_their_variables_from_launch_and_from_the_mpi_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wanted = {"WANDB_API_KEY", "WANDB_PROJECT", "MLFLOW_TRACKING_URI", "DATABRICKS_TOKEN", "https_proxy"}
    of_this_host = {"WANDB_SERVICE", "CUDA_VISIBLE_DEVICES"}
    # A variable for each family that launch forwards, so that the script's list cannot fall behind.
    families = {f"{prefix}X" if prefix.endswith("_") else prefix for prefix in agent_links._PREFIXES}
    variables = dict.fromkeys(wanted | of_this_host | families, "here")
    monkeypatch.setattr(os, "environ", variables | {"HOME": str(tmp_path)})
    assert forwarded_variables().keys() == wanted | families
    (tmp_path / "hosts").write_text("a slots=1\n")
    (tmp_path / "mpirun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    done = run([ROOT / "launch/mpi.sh", tmp_path / "hosts"], env=variables | {"PATH": f"{tmp_path}:{SYSTEM_PATH}"})
    assert set(re.findall(r"-x (\w+)", done.stdout)) == wanted | families | {"MASTER_ADDR"}
    assert "here" not in done.stdout


def test_a_platforms_flags_are_separated_from_ours():
    flags = "--data_url s3://x --init_method=tcp://h:6666 --steps 5 --rank 1 --debug --world_size 16 --nnodes 2"
    start = read_cloud_start([*flags.split(), "--nproc_per_node=8", "--optimizer.lrr=1"])
    assert (start.address, start.port, start.node, start.nodes, start.ranks_per_node) == ("h", 6666, 1, 2, 8)
    assert start.arguments == ["--steps", "5", "--optimizer.lrr=1"]
    assert start.ignored == ["--data_url", "--debug"]


@pytest.mark.parametrize(
    "flags", ["env://", "tcp://h", "tcp://h:99999", "tcp://h:1 --rank 2 --world_size 2", "tcp://h:1 --nnodes two"]
)
def test_a_platforms_wrong_flags_are_refused(flags):
    with pytest.raises(UserError):
        read_cloud_start(["--init_method", *flags.split()])


@pytest.mark.parametrize(
    ("exits", "status", "cause"),
    [
        ([(0, None), (0, None)], 0, ""),
        # The types decide, even where the messages suggest the opposite.
        ([(1, LostContact("a")), (1, RunFailed("Lost contact with another rank"))], 1, "rank 1 on h .*Lost contact.*"),
        ([(1, LostContact("a")), (1, RankUnresponsive("rank 2 hangs"))], 1, "rank 2 hangs"),
        ([(1, RankUnresponsive("a")), None], 1, "rank 1 on h exited.*last line"),
        ([(1, LostContact("a")), (75, None)], 75, ""),
        ([(1, LostContact("a")), (2, UserError("no such file"))], 2, "rank 1 on h .*no such file"),
        ([(2, UserError("a")), (2, UserError("a"))], 2, ""),  # rank 0 has printed it
    ],
)
def test_the_root_cause_of_a_failure_follows_from_the_types_of_the_errors(tmp_path, monkeypatch, exits, status, cause):
    link, events = mock.Mock(host=Host("h")), queue.SimpleQueue()
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    for rank, reported in enumerate(exits):
        monkeypatch.setenv("RANK", str(rank))
        if reported:
            report_exit(*reported)
        events.put((link, "output", {"rank": rank, "text": "Error: last line\n"}))
        events.put((link, "exit", {"rank": rank, "how": "exited", **(first_report(tmp_path, rank, "exit") or {})}))
    attempt = Attempt(mock.Mock(answering=[link], events=events), JobLayout([2], "127.0.0.1", 1))
    found = attempt.run(["train"], Experiment(), StopRequests(None))
    assert found[0] == status
    assert re.fullmatch(cause, found[1], re.DOTALL), found


def test_a_machine_without_ssh_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "hosts").write_text("127.0.0.2\n")
    assert main(["launch", f"--hostfile={tmp_path / 'hosts'}"]) == 2
    assert re.search(r"(?s)does not answer: .*ssh.*No such file.*`ssh 127.0.0.2 true`", capsys.readouterr().err)


@pytest.mark.cluster
def test_the_scripts_are_clean_under_shellcheck():
    require("shellcheck")
    scripts = [*ROOT.glob("launch/*.sh"), *ROOT.glob("tests/support/*.sh"), ROOT / ".ci/run"]
    done = run(["shellcheck", *scripts], env={"PATH": SYSTEM_PATH})
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.integration
def test_localhost_needs_no_ssh_and_ctrl_c_saves_and_stops(workspace):
    (workspace.folder / "hosts").write_text("localhost slots=2\n")
    flags = ["--hostfile", workspace.folder / "hosts", *workspace.flags(steps=10**6)]
    variables = {"PATH": str(BIN), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    job = Started([BIN / "pretrain", "launch", *flags], variables, workspace.folder)
    job.wait_for(lambda: steps_logged(workspace.folder / "run"))
    job.process.send_signal(signal.SIGINT)
    assert job.status() == 75, job.output
    assert "2 ranks" in job.output
    assert workspace.checkpoints() == [f"step-{workspace.series(key='step')[-1]}"]
    assert sorted(path.name for path in workspace.folder.glob("run/logs/*/*")) == ["rank-0.log", "rank-1.log"]


@pytest.mark.integration
def test_a_mistake_is_not_restarted_and_no_log_lands_in_a_foreign_folder(workspace):
    (workspace.folder / "run").mkdir()
    (workspace.folder / "run/thesis.tex").write_text("mine")
    done = run([BIN / "pretrain", "launch", "--restarts=2", *workspace.flags()])
    assert done.returncode == 2
    assert done.stdout.count("Error: ") == done.stdout.count("holds thesis.tex") == 1
    assert snapshot(workspace.folder / "run") == {"thesis.tex": b"mine"}
