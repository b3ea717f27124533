"""The Triton kernels against PyTorch in float64: on a GPU, and without one in Triton's interpreter."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from pretrain.models.attention.kernels import KERNELS
from pretrain.models.attention.selection import find_fault
from pretrain.models.batch import Boundaries
from pretrain.models.optimized import OPTIMIZATIONS, cpu, cuda
from pretrain.models.optimized.attention import Options
from pretrain.models.optimized.cuda.activation import GatedGelu
from pretrain.models.optimized.cuda.attention import CudaAttention
from pretrain.models.optimized.cuda.norm import Norm
from pretrain.objectives.cross_entropy import _GpuCrossEntropy, find_fused_fault
from tests.support.processes import run

IS_INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
# The interpreter has no bf16.
HALVES = [torch.float16] if IS_INTERPRETED else [torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
LENGTHS = (1, 130, 64, 7) if IS_INTERPRETED else (1, 1030, 64, 7, 128, 129, 300)

on_a_gpu = pytest.mark.gpu if not IS_INTERPRETED else pytest.mark.filterwarnings("ignore::RuntimeWarning")


def noise(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def assert_same(ours, theirs, inputs, tolerance):
    """Each function gives a tensor or several. All get a gradient."""
    results = []
    for function, tensors in ((ours, inputs), (theirs, [tensor.double() for tensor in inputs])):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        incoming = [noise(*output.shape, seed=9 + n).bfloat16().to(output) for n, output in enumerate(outputs)]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, incoming)])
    errors = [((found - exact).norm() / exact.norm()).item() for found, exact in zip(*results, strict=True)]
    assert all(error < tolerance for error in errors), errors


def rows_of(lengths):
    return Boundaries(tuple(lengths), torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int())


def exact_attention(q, k, v, lengths, options, kept=1.0):
    """With one matrix of scores for the whole row."""
    at = torch.arange(len(q), device=DEVICE)
    sequences = torch.tensor(lengths, device=DEVICE).cumsum(0).le(at[:, None]).sum(1)
    allowed = (sequences == sequences[:, None]) & ((at - at[:, None]).abs() <= (options.reach or len(q)))
    allowed &= at <= at[:, None] if options.causal else True
    scores = (torch.einsum("qhd,khd->hqk", q, k) * options.scale).masked_fill(~allowed, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1) * kept, v)


@on_a_gpu
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("size", "changes"),
    [(64, {}), (64, {"reach": 64}), (64, {"reach": 3}), (64, {"causal": True}), (32, {}), (16, {"reach": 70})],
)
def test_attention(dtype, size, changes):
    options = Options(size**-0.5, **changes)
    assert_same(
        lambda *qkv: CudaAttention.apply(rows_of(LENGTHS), options, None, *qkv),
        lambda *qkv: exact_attention(*qkv, LENGTHS, options),
        noise(3, sum(LENGTHS), 3, size, dtype=dtype),
        TOLERANCE[dtype],
    )


@on_a_gpu
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("size", "reach", "autocast"),
    [(64, None, False), (64, 64, False), (64, 64, True), (32, None, True), (16, 5, False)],
)
def test_attention_with_rotary_embeddings(dtype, size, reach, autocast):
    from transformers.models.modernbert.modeling_modernbert import rotate_half

    options, angles = Options(size**-0.5, reach=reach), noise(sum(LENGTHS), size // 2).repeat(1, 2) * 3
    cos, sin = (table if autocast else table.to(dtype) for table in (angles.cos(), angles.sin()))

    def exact(qkv):
        q, k = (part * cos[:, None] + rotate_half(part) * sin[:, None] for part in qkv.unbind(1)[:2])
        return exact_attention(q, k, qkv[:, 2], LENGTHS, options)

    inputs = [noise(sum(LENGTHS), 3, 3, size, dtype=dtype)]
    assert_same(
        lambda qkv: CudaAttention.apply(rows_of(LENGTHS), options, (cos, sin), qkv), exact, inputs, TOLERANCE[dtype]
    )


def dropped_attention(lengths, options, *qkv, seed=0):
    torch.manual_seed(seed)
    return CudaAttention.apply(rows_of(lengths), options, None, *qkv)


def attention_masks(lengths, heads, options, dtype, seed=0):
    """[heads, queries, keys]. With equal scores and one-hot values, the output shows the masks of 64 keys."""
    zeros = torch.zeros(sum(lengths), heads, 64, dtype=dtype, device=DEVICE)
    one_hot = torch.eye(len(zeros), -len(zeros) // 64 * -64, dtype=dtype, device=DEVICE)
    parts = [part[:, None].expand_as(zeros) for part in one_hot.split(64, 1)]
    outputs = [dropped_attention(lengths, options, zeros, zeros, part, seed=seed) for part in parts]
    return torch.cat(outputs, -1).transpose(0, 1)[..., : len(zeros)] != 0


@on_a_gpu
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("reach", [None, 40])
def test_attention_drops_the_same_weights_in_all_three_kernels(dtype, reach):
    lengths, options = (140, 50), Options(0.125, dropout=0.25, reach=reach)
    kept = attention_masks(lengths, 2, options, dtype) / 0.75
    assert_same(
        lambda *qkv: dropped_attention(lengths, options, *qkv),
        lambda *qkv: exact_attention(*qkv, lengths, options, kept),
        noise(3, sum(lengths), 2, 64, dtype=dtype),
        TOLERANCE[dtype],
    )


def assert_independent(masks, rate):
    """Of [variants, rows, columns]: the rate, and no correlation between variants, rows or columns beyond chance."""
    scores = (masks.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    assert scores.mean().abs() < 4 / scores.numel() ** 0.5
    scores = (scores - scores.mean()) / scores.std()
    for vectors in (scores.flatten(1), scores.flatten(0, 1), scores.mT.flatten(0, 1)):
        pairs = torch.triu_indices(len(vectors), len(vectors), 1).unbind()
        correlations = (vectors @ vectors.T)[pairs] / vectors.shape[1] ** 0.5
        assert correlations.abs().max() < 7
        assert correlations.square().mean() < 1 + 6 / len(correlations) ** 0.5


@on_a_gpu
def test_the_masks_of_attention_are_independent():
    options = Options(0.125, dropout=0.3)
    masks = torch.cat([attention_masks((128, 128), 2, options, torch.float16, seed) for seed in (0, 1)])
    assert_independent(torch.cat([masks[:, :128, :128], masks[:, 128:, 128:]]), 0.3)


def norm_mask(rows, size, dropout):
    ones = torch.ones(rows, size, device=DEVICE)
    return Norm.apply(ones, 0 * ones, ones[0], None, 1e-5, dropout)[1] != 0


@on_a_gpu
def test_the_masks_of_the_norm_are_independent():
    assert_independent(torch.stack([norm_mask(256, 256, (0.3, seed)) for seed in (0, 1, 2, 2**61 + 5)]), 0.3)
    assert not norm_mask(4, 256, (1.0, 0)).any()


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(("rows", "size"), [(1, 24), (37, 768), (5, 4100), (9 if IS_INTERPRETED else 9001, 1024)])
def test_norm(dtype, rows, size):
    inputs, dropout = (*noise(2, rows, size, dtype=dtype), *noise(2, size, dtype=dtype, seed=1)), (0.25, 7)
    kept = norm_mask(rows, size, dropout).double() / 0.75

    def exact(input, residual, weight, bias):
        total = input * kept + residual
        return functional.layer_norm(total, (size,), weight, bias), total

    assert_same(lambda *tensors: Norm.apply(*tensors, 1e-5, dropout), exact, inputs, TOLERANCE[dtype])
    assert_same(
        lambda input, weight: Norm.apply(input, None, weight, None, 1e-5, (0.0, 0)),
        lambda input, weight: (functional.layer_norm(input, (size,), weight), input * 1),
        (inputs[0] + 3, inputs[2]),
        TOLERANCE[dtype],
    )


@on_a_gpu
def test_norm_keeps_a_residual_in_fp32_as_autocast_does():
    inputs = noise(9, 48, dtype=torch.float16), noise(9, 48, seed=1), noise(48, seed=2)
    assert {tensor.dtype for tensor in Norm.apply(*inputs, None, 1e-5, (0.0, 0))} == {torch.float32}
    assert_same(
        lambda *tensors: Norm.apply(*tensors, None, 1e-5, (0.0, 0))[0],
        lambda input, residual, weight: functional.layer_norm(input + residual, (48,), weight),
        inputs,
        TOLERANCE[torch.float16],
    )


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("size", [7, 1152])
def test_gated_gelu(dtype, size):
    inputs = [noise(1, 13, 2 * size, dtype=dtype) * 2]
    assert_same(GatedGelu.apply, lambda x: functional.gelu(x[..., :size]) * x[..., size:], inputs, TOLERANCE[dtype])


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(("size", "padded"), [(2, 2), (9001, 9001), (9001, 9024), (8192, 8192)])
def test_cross_entropy(dtype, size, padded):
    labels = torch.tensor([0, size - 1, -100, size // 2], device=DEVICE)
    logits = noise(4, padded, dtype=dtype) * 3
    logits[1, : size - 1][:5000] = -torch.inf  # a whole block
    assert_same(
        lambda logits: _GpuCrossEntropy.apply(logits[:, :size], labels),
        lambda logits: functional.cross_entropy(logits[:, :size], labels, reduction="sum"),
        [logits],
        TOLERANCE[dtype],
    )


@on_a_gpu
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_logits_that_have_overflowed_give_no_finite_loss(fault):
    logits = noise(2, 5000)
    logits[1, 4500] = fault
    assert not _GpuCrossEntropy.apply(logits, torch.tensor([0, 1], device=DEVICE)).isfinite()


@on_a_gpu
def test_the_checks_at_the_start_of_a_run_pass(monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr(cuda, "takes", lambda _: True)
        monkeypatch.setattr(cpu, "takes", lambda _: False)
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    assert OPTIMIZATIONS["gpu_norm"].self_test() and OPTIMIZATIONS["gpu_activation"].self_test()
    assert find_fused_fault(torch.device(DEVICE), torch.float16) is None
    assert find_fault(KERNELS["triton"], torch.device(DEVICE), torch.float16, 16) is None


@pytest.mark.integration
def test_all_of_these_pass_in_the_interpreter():
    triton = Path(sys.prefix, "triton")
    if not triton.is_dir():
        pytest.skip("`make install-dev` installs Triton")
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(triton)}
    done = run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not integration", __file__],
        env=variables,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-6000:]
