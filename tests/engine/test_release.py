"""What a run leaves in the process."""

import gc
from contextlib import contextmanager

import pytest
import torch

import pretrain
from pretrain.engine.memory import release
from pretrain.main import main
from tests.support.objectives import settings_for
from tests.support.workspace import NO_DROPOUT, SHAPE, engine_json

pytestmark = pytest.mark.slow

WIDE = {"model__overrides": SHAPE | NO_DROPOUT | {"hidden_size": 64, "intermediate_size": 512}, "steps": 2}
ONE_MATRIX = 64 * 512 * 2
"""The bytes of one of the model's four largest weights, in bf16."""


def tensor_bytes():
    tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
    storages = {tensor.untyped_storage() for tensor in tensors if type(tensor) in (torch.Tensor, torch.nn.Parameter)}
    return sum(storage.nbytes() for storage in storages if storage.device.type == "cpu")


@contextmanager
def leaving_no_tensors():
    """The collector is off, since nobody knows when it would come."""
    gc.disable()
    try:
        before = tensor_bytes()
        yield
        assert tensor_bytes() - before < ONE_MATRIX
    finally:
        gc.enable()


class Failing(pretrain.Callback):
    def on_log(self, metrics):
        raise KeyboardInterrupt


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", range(4))
def test_a_run_frees_its_tensors_also_while_its_error_is_kept(workspace, stage, precision):
    deepspeed = engine_json(stage, precision)
    deepspeed["zero_optimization"]["reduce_bucket_size"] = 100_000
    with leaving_no_tensors():
        workspace.train(deepspeed=deepspeed, **WIDE)
        with pytest.raises(KeyboardInterrupt) as kept:
            workspace.train("failing", [Failing()], deepspeed=deepspeed, **WIDE)
    assert kept.value.__traceback__


def test_so_do_evaluating_and_each_seed_of_fine_tuning(workspace):
    settings = settings_for(workspace, "mlm") | WIDE
    model = str(workspace.train(**settings).output / "model")
    data = [f"--data.cache={workspace.folder}/cache", "--data.max_length=24", "--device=cpu"]
    tuning = [f"--data.train={settings['data__train']}", "--data.holdout=0.2", "--steps=2", "--seeds=2"]
    with leaving_no_tensors():
        assert main(["evaluate", model, f"--data.eval={workspace.corpus}", "--sample_bytes=0", *data]) == 0
        assert main(["finetune", model, f"--output={workspace.folder}/tuned", *tuning, *data]) == 0


def test_the_device_cache_is_emptied_once_the_tensors_are_free(workspace, monkeypatch):
    left = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: left.append(tensor_bytes()))
    as_on_a_gpu = lambda _: release.empty_device_cache(torch.device("cuda"))  # noqa: E731
    monkeypatch.setattr("pretrain.build.engine.empty_device_cache", as_on_a_gpu)
    before = tensor_bytes()
    workspace.train(**WIDE)
    assert left[-1] - before < ONE_MATRIX
