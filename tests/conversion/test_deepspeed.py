"""Checkpoints that real DeepSpeed wrote on two ranks."""

import functools
import runpy
import shutil

import pytest
import torch

from tests.conversion.producers import OVERRIDES, assert_same_weights, load, small_bert
from tests.support.processes import Job

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    script = functools.partial(runpy.run_module, "tests.conversion.their_script", run_name="__main__")
    job = Job(folder, [], ranks=2, variables={"OUTPUT": folder}, prepare=script)  # it exits before our command starts
    assert job.statuses() == [0, 0], job.output[-6000:]
    return folder


# One test, so that the suite's workers do not each start the ranks.
def test_every_stage_converts_exactly_and_a_lost_file_is_named(saved, convert, refusal, workspace):
    cases, out = sorted(saved.glob("?-*/")), workspace.folder / "out"
    assert len(cases) == 9
    for case in cases:
        report = convert(case, out, "--overwrite", **OVERRIDES)
        model = load(out)
        assert_same_weights(model.state_dict(), torch.load(f"{case}.pt"))
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        assert set(report["mapped"]) == {f"network.{name}" for name in model.state_dict()}
        assert (set(report["dropped"]), report["missing"]) == ({"optimizer", "temperature"}, [])
        assert ("16-bit" in str(report["notices"])) == (case.name == "0-bf16")

    out, tag = workspace.folder / "other", "global_step1"
    assert "do not reveal num_attention_heads or hidden_act" in refusal(saved / "3-bf16", out)
    small_bert(hidden_size=6, intermediate_size=7).config.save_pretrained(saved / "3-bf16")
    assert "vocab_size is 97 by the tensors" in str(
        convert(saved / "3-bf16" / tag, workspace.folder / "tag")["notices"]
    )
    own_file = saved / "3-bf16" / tag / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    assert "is being converted" in refusal(saved / "3-bf16", own_file, "--to=state_dict", "--overwrite")
    still = {"model__name": saved / "3-bf16", "model__overrides": {}, "steps": 1, "optimizer__lr": 0}
    # With a cache each, as on two hosts, both ranks must convert.
    flags = [workspace.flags(**still, data__cache=workspace.folder / f"cache-{rank}") for rank in range(2)]
    job = Job(workspace.folder, flags.__getitem__, ranks=2)
    assert job.statuses() == [0, 0], job.output
    theirs = torch.load(saved / "3-bf16.pt")
    assert_same_weights(workspace.weights(), {name: theirs[name] for name in workspace.weights()})

    for case, lost in [
        ("2-bf16", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("3-fp32", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("1-fp32", "mp_rank_00_model_states.pt"),
    ]:
        (saved / case / tag / lost).unlink()
        assert f"lacks {lost}" in refusal(saved / case, out, **OVERRIDES)
    convert(saved / "2-bf16" / tag / "mp_rank_00_model_states.pt", workspace.folder / "rounded", **OVERRIDES)
    rounded = {name: tensor.bfloat16().float() for name, tensor in torch.load(saved / "2-bf16.pt").items()}
    assert_same_weights(load(workspace.folder / "rounded").state_dict(), rounded)
    shard = saved / "2-fp32" / tag / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shard.write_bytes(shard.read_bytes()[:-500])
    assert f"{shard} is incomplete" in refusal(saved / "2-fp32", out, **OVERRIDES)
    shutil.copy(shard, saved / "0-fp32" / tag / "mp_rank_01_model_states.pt")
    assert "tensor, pipeline or expert" in refusal(saved / "0-fp32", out, **OVERRIDES)
    assert not out.exists()
