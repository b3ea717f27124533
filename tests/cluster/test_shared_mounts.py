"""Ranks on hosts whose mounts cache names and attributes, as NFS clients do. Results are judged on the server."""

import json
import os
import shutil
import signal
import sys
from contextlib import closing

import pytest
import torch
import transformers

import pretrain
from pretrain.checkpoints.history import CheckpointHistory
from pretrain.data.store import joining, sharding, tokenizing
from pretrain.distributed import ALONE
from pretrain.storage import locks
from tests.support import faults
from tests.support.hosts import Started
from tests.support.mounts import Mounts, build_client
from tests.support.processes import free_port, steps_logged
from tests.support.workspace import NO_DROPOUT, engine_json, make_documents, write_jsonl

pytestmark = pytest.mark.cluster

SETTINGS = {"schedule__name": "constant", "checkpoint__every": 2, "deepspeed": engine_json(1)}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return build_client(tmp_path_factory.mktemp("client"))


@pytest.fixture
def mounts(client, workspace, request):
    with closing(Mounts(client, workspace.folder, getattr(request, "param", "shared"))) as mounts:
        yield mounts


@pytest.fixture(scope="module")
def expected(module_workspace):
    """The losses of the first `steps` steps, from one process on a local disk."""
    module_workspace.train(**SETTINGS | {"deepspeed": {}, "steps": 40})
    return lambda steps: pytest.approx(module_workspace.series()[:steps], abs=1e-4)


def flags(workspace, **settings):
    return workspace.flags("shared/run", **SETTINGS | {"data__cache": workspace.folder / "shared/cache"} | settings)


def succeed(job):
    assert set(job.statuses()) == {0}, job.output
    return job.output


def intact_steps(run):
    """Opening a checkpoint checks each file against its checksum."""
    history = CheckpointHistory(run)
    return [history.open(step, ALONE).state.progress.steps for step in history.steps()]


def test_the_mounts_cache_as_nfs_does(mounts):
    assert mounts.shell(0, "mkdir old && echo a > file && test -s file && ! test -e late")
    assert mounts.shell(1, "mv old new && echo bcd >> file && touch late")
    assert mounts.shell(0, "test -d old && ! test -e late")
    assert mounts.shell(0, 'test "$(stat -c %s file)" = 2 && test "$(wc -c < file)" = 6')


def test_checkpoints_stay_intact_and_either_host_can_resume(workspace, mounts, expected):
    succeed(mounts.job(flags(workspace, steps=8)))
    assert intact_steps(mounts.server / "run") == [8, 6, 4]
    assert "Resuming from step 8" in succeed(mounts.job(flags(workspace, steps=12), hosts=(1, 0)))
    assert "Resuming from step 12" in succeed(mounts.job(flags(workspace, steps=14), hosts=(0,)))
    assert "has finished, at step 14" in succeed(mounts.job(flags(workspace, steps=14), hosts=(1, 0)))
    assert workspace.checkpoints("server/run") == ["step-10", "step-12", "step-14", "step-8"]  # where it first finished
    assert intact_steps(mounts.server / "run") == [14, 12, 10, 8]
    assert workspace.series("server/run") == expected(14)
    assert not list(mounts.server.rglob("*.partial"))


def test_a_host_that_remembers_a_name_does_not_use_the_folder_that_had_it(workspace, mounts, expected):
    succeed(mounts.job(flags(workspace, steps=4, seed=2)))
    assert mounts.shell(1, "cat run/checkpoints/*/checkpoint.json") and mounts.shell(0, "mv run other")
    succeed(mounts.job(flags(workspace, steps=4), hosts=(0,)))
    assert "Resuming from step 4" in succeed(mounts.job(flags(workspace, steps=6)))
    assert intact_steps(mounts.server / "other") == [4, 2]

    # The second host knows step-6 as the damaged one, which the first then puts aside and writes again.
    assert mounts.shell(1, "echo >> run/checkpoints/step-6/config.json")
    assert "step-6 is damaged" in succeed(mounts.job(flags(workspace, steps=8), hosts=(0,)))
    assert mounts.shell(0, "rm -r run/checkpoints/step-8")
    output = succeed(mounts.job(flags(workspace, steps=10), hosts=(1, 0)))
    assert "Resuming from step 6" in output and "damaged" not in output
    assert workspace.series("server/run") == expected(10)


def test_a_host_that_remembers_a_miss_does_not_start_the_run_again(workspace, mounts, expected):
    assert mounts.shell(1, "mkdir run && ! test -e run/run.json && ! test -e run/checkpoints && ! test -e cache")
    succeed(mounts.job(flags(workspace, steps=4), hosts=(0,)))
    assert "Resuming from step 4" in succeed(mounts.job(flags(workspace, steps=6), hosts=(1, 0)))
    assert workspace.series("server/run") == expected(6)


def test_a_checkpoint_that_lost_a_file_is_not_committed_and_pushes_out_no_other(workspace, mounts):
    job = mounts.job(flags(workspace, checkpoint__keep=1), prepare=faults.lose_file_of_rank_1_at_step_4)
    assert job.statuses() == [1, 1], job.output
    assert "step-4 lacks rank-00001-000.safetensors" in job.output
    assert workspace.checkpoints("server/run") == ["step-2"]
    assert intact_steps(mounts.server / "run") == [2]


def test_a_url_as_the_output_with_a_shared_cache(workspace, mounts, expected):
    output = f"file://{workspace.folder}/remote"
    for steps, hosts in [(4, (0, 1)), (8, (1, 0)), (10, (0, 1))]:
        succeed(mounts.job(flags(workspace, output=output, steps=steps), hosts))
    assert workspace.series("remote") == expected(10)
    for folder in (workspace.folder / "remote/checkpoints").iterdir():
        if not any(folder.iterdir()):  # a URL knows only files, so pruning leaves these
            folder.rmdir()
    assert intact_steps(workspace.folder / "remote") == [10, 8, 6, 4]  # it first finished at step 4


def tokenize_in_pieces_and_log():
    sharding._LARGE_BYTES, sharding._PIECE_BATCHES, tokenizing._BATCH_CHARACTERS = 30_000, 2, 2000
    real_note = joining.Notes.add

    def note(notes, found, reading):
        print(f"Made the shard of {reading.path.name}", flush=True)
        real_note(notes, found, reading)

    joining.Notes.add = note


def prepare(workspace, mounts, hosts, **settings):
    arguments = ["prepare", "--json", *flags(workspace, **{"data__train": mounts.path / "text"} | settings)]
    arguments.append("--output=null")
    return mounts.job(arguments, hosts, tokenize_in_pieces_and_log)


def printed(job):
    (line,) = (line for line in succeed(job).splitlines() if line.startswith("{"))
    return json.loads(line)


@pytest.fixture
def text(mounts):
    (mounts.server / "text").mkdir()
    for number, count in enumerate([20, 20, 3000, 20]):
        write_jsonl(mounts.server / f"text/{number}.jsonl", make_documents(count, seed=number))
    return mounts.server / "text"


def test_hosts_make_each_cache_entry_once_and_use_each_others_store(workspace, mounts, text):
    alone = pretrain.prepare(workspace.experiment(data__train=text))
    job = prepare(workspace, mounts, (0, 1))
    assert printed(job)["fingerprint"] == alone.fingerprint
    assert [job.output.count(f"Made the shard of {number}.jsonl") for number in range(4)] == [1] * 4
    assert not [*mounts.server.rglob("*.partial"), *mounts.server.glob("cache/pieces/*")]

    (store,) = printed(job)["stores"]
    assert mounts.shell(1, "! test -e store") and mounts.shell(0, f"cp -r {store} store && rm -r cache text")
    succeed(mounts.job(flags(workspace, data__train=mounts.path / "store", tokenizer__name=None), hosts=(1, 0)))
    workspace.train("alone", **SETTINGS, data__train=alone.stores)
    assert workspace.series("server/run") == pytest.approx(workspace.series("alone"), abs=1e-4)


def test_a_file_just_edited_on_another_host_is_tokenized_again(workspace, mounts, text):
    before = printed(prepare(workspace, mounts, (0,), data__train=mounts.path / "text/0.jsonl"))
    assert mounts.shell(0, "stat text/0.jsonl") and mounts.shell(1, "cat text/1.jsonl >> text/0.jsonl")
    after = printed(prepare(workspace, mounts, (0,), data__train=mounts.path / "text/0.jsonl"))
    assert (before["records"], after["records"]) == (20, 40)


@pytest.mark.parametrize("mounts", ["local"], indirect=True)
class TestWhereLocksHoldWithinOneHost:
    def test_a_job_on_several_hosts_is_refused_before_any_work(self, workspace, mounts):
        for key, arguments in [
            ("output", flags(workspace)),
            ("data.cache", flags(workspace, output=str(workspace.folder / "local"))),
            ("data.cache", ["prepare", *flags(workspace), "--output=null"]),
        ]:
            job = mounts.job(arguments)
            assert job.statuses() == [2, 2], job.output
            assert f"{key}: the locks of {mounts.path}" in job.output and "(rank 1 on host1)" in job.output
        assert not list(mounts.server.iterdir())

    def test_another_host_cannot_join_a_live_run_but_resumes_a_killed_one(self, workspace, mounts, expected):
        first = mounts.job(flags(workspace, steps=10**6, checkpoint__keep_every=2), (0,), renew_leases_often)
        first.wait_for(lambda: steps_logged(mounts.server / "run") > 6)
        second = mounts.job(flags(workspace, steps=10**6), (1,), renew_leases_often)
        assert second.statuses() == [2] and "another run is using" in second.output
        assert first.kill() == [-signal.SIGKILL]
        steps = intact_steps(mounts.server / "run")[0] + 1
        assert "Resuming" in succeed(mounts.job(flags(workspace, steps=steps), (1,), renew_leases_often))
        assert workspace.series("server/run")[:6] == expected(6)

    def test_separate_jobs_can_fill_one_cache(self, workspace, mounts, text):
        jobs = [prepare(workspace, mounts, (host,)) for host in (0, 1)]
        alone = pretrain.prepare(workspace.experiment(data__train=text))
        assert [printed(job)["fingerprint"] for job in jobs] == [alone.fingerprint] * 2


def renew_leases_often():
    locks.RENEWAL_SECONDS = 1


@pytest.mark.parametrize("mounts", ["none"], indirect=True)
def test_a_mount_without_locks_is_refused(workspace, mounts):
    for settings in ({"output": str(workspace.folder / "local")}, {"data__cache": workspace.folder / "cache"}):
        job = mounts.job(flags(workspace, **settings), hosts=(0,))
        assert job.statuses() == [2], job.output
        assert "has no file locks" in job.output and "Lustre with flock" in job.output


def test_the_main_job_is_killed_and_resumes_to_the_losses_of_a_local_run(workspace, mounts, request):
    """On Wikipedia's text where that is at hand."""
    settings = {"steps": 40, "checkpoint__every": 5, "eval_every": 20, "data__holdout": 0.05}
    if os.environ.get("PRETRAIN_SHARED"):
        (source := workspace.folder / "wiki").mkdir()
        for name in ("part-0.jsonl.xz", "part-1.jsonl.xz"):  # one for each host to tokenize
            shutil.copy(request.getfixturevalue("shared") / "data/en_wiki" / name, source)
        settings |= {"tokenizer__name": None, "tokenizer__vocab_size": 2000, "data__max_length": 128}
        settings |= {"model__overrides": NO_DROPOUT, "optimizer__lr": 1e-3, "data__holdout": 0.004}
        shutil.copytree(source, mounts.server / "text")
    else:
        source = workspace.corpus
        shutil.copy(source, mounts.server / "text")
    workspace.train("local", **SETTINGS | settings | {"deepspeed": {}, "data__train": source})
    command = [sys.executable, "pretrain/main.py", *flags(workspace, **settings, data__train=mounts.path / "text")]

    def start():
        job = os.environ | {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        job["MASTER_PORT"] = str(free_port())
        return [Started(mounts.on(rank, *command), job | {"RANK": str(rank)}, workspace.folder) for rank in (0, 1)]

    ranks = start()
    ranks[0].wait_for(lambda: steps_logged(mounts.server / "run") > 12)
    for rank in ranks:
        rank.process.kill()
    assert [rank.status() for rank in ranks] == [-signal.SIGKILL] * 2
    ranks = start()
    assert [rank.status() for rank in ranks] == [0, 0], [rank.output for rank in ranks]
    assert "Resuming from step" in ranks[0].output
    for key in ("loss", "eval_loss"):
        assert workspace.series("server/run", key) == pytest.approx(workspace.series("local", key), abs=1e-4)
    assert intact_steps(mounts.server / "run") == [40, 35, 30]
    exported = transformers.AutoModelForMaskedLM.from_pretrained(mounts.server / "run/model").state_dict()
    for name, tensor in workspace.weights("local").items():
        torch.testing.assert_close(exported[name], tensor, rtol=0, atol=1e-3)
