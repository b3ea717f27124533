"""GELU of each row's first half, times its second half."""

import triton
import triton.language as tl


@triton.jit
def _places(count: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    outputs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return outputs, outputs // SIZE * (2 * SIZE) + outputs % SIZE, outputs < count.to(tl.int64) * SIZE


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit(do_not_specialize=["count"])
def gated_gelu_forward(
    both: tl.tensor, output: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    outputs, inputs, is_inside = _places(count, SIZE, BLOCK)
    x = tl.load(both + inputs, is_inside).to(tl.float32)
    gate = tl.load(both + inputs + SIZE, is_inside).to(tl.float32)
    tl.store(output + outputs, x * _normal_cdf(x) * gate, is_inside)


@triton.jit(do_not_specialize=["count"])
def gated_gelu_backward(
    both: tl.tensor, gradient: tl.tensor, result: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    outputs, inputs, is_inside = _places(count, SIZE, BLOCK)
    x = tl.load(both + inputs, is_inside).to(tl.float32)
    gate = tl.load(both + inputs + SIZE, is_inside).to(tl.float32)
    incoming = tl.load(gradient + outputs, is_inside).to(tl.float32)
    cdf, density = _normal_cdf(x), tl.exp(-0.5 * x * x) * 0.3989422804014327
    tl.store(result + inputs, incoming * gate * (cdf + x * density), is_inside)
    tl.store(result + inputs + SIZE, incoming * x * cdf, is_inside)
