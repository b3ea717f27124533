from dataclasses import replace

import pytest
import torch

from pretrain import UserError
from pretrain.models.attention.kernels import KERNELS, Options, plain
from pretrain.models.attention.selection import choose_kernel, find_fault
from pretrain.models.batch import Boundaries
from pretrain.models.optimized.dropout import Dropout

CPU = torch.device("cpu")


def leaking(q, k, v, rows, options):
    return plain(q, k, v, Boundaries((len(q),), rows.offsets), options)


def one_too_wide(q, k, v, rows, options):
    return plain(q, k, v, rows, replace(options, reach=options.reach and options.reach + 1))


def without_dropout(q, k, v, rows, options):
    return plain(q, k, v, rows, replace(options, dropout=0.0))


def with_other_dropout_in_backward(q, k, v, rows, options):
    forward, backward = (plain(q, k, v, rows, options) for _ in range(2))
    return forward.detach() + backward - backward.detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_check_passes_right_kernels_and_fails_wrong_ones(dtype):
    torch.manual_seed(0)
    assert [find_fault(KERNELS[name], CPU, dtype, 16) for name in ("sdpa", "plain")] == [None, None]
    assert "differ from plain" in find_fault(leaking, CPU, dtype, 16)
    assert "differ from plain" in find_fault(one_too_wide, CPU, dtype, 16)
    assert "ignores dropout" in find_fault(without_dropout, CPU, dtype, 16)
    assert "backward" in find_fault(with_other_dropout_in_backward, CPU, dtype, 16)


@pytest.mark.parametrize("kernel", ["triton", "flash", "efficient"])
def test_forcing_a_cuda_kernel_on_a_cpu_is_refused(kernel):
    with pytest.raises(UserError, match=f"{kernel} does not work on cpu"):
        choose_kernel(kernel, CPU, torch.float32, 64)


@pytest.mark.parametrize("options", [Options(0.1), Options(0.1, dropout=0.1, reach=4)])
def test_the_cuda_calls_fit_their_operators(options):
    q, k, v = (torch.empty(30, 2, 64, dtype=torch.float16, device="meta", requires_grad=True) for _ in range(3))
    rows = Boundaries((20, 10), torch.empty(3, dtype=torch.int32, device="meta"))
    assert KERNELS["efficient"](q, k, v, rows, options).shape == q.shape  # its backward pass does not run on meta
    output = KERNELS["flash"](q, k, v, rows, options)
    output.sum().backward()
    assert output.shape == q.grad.shape == k.grad.shape == v.grad.shape == (30, 2, 64)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "dtype"), [("triton", torch.bfloat16), ("flash", torch.bfloat16), ("efficient", torch.float32)]
)
def test_the_cuda_kernels_equal_the_plain_one(kernel, dtype):
    assert find_fault(KERNELS[kernel], torch.device("cuda"), dtype, 64) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_dropout_keeps_its_probability_and_the_mean(dtype):
    torch.manual_seed(0)
    values = (torch.rand(1001, 999) + 1).to(dtype).requires_grad_()
    dropped = Dropout(0.1)(values)
    dropped.sum().backward()
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=1e-3)
    assert (dropped.double().mean() / values.double().mean()).item() == pytest.approx(1, abs=1e-3)
    assert torch.equal(values.grad == 0, dropped == 0)
    assert values.grad.max().item() == pytest.approx(1 / 0.9, rel=4e-3)
