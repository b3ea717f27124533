"""Our attention kernel beside PyTorch's flash attention on a GPU: one layer's forward and backward pass, in bf16."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.common import describe_machine
from pretrain.models.attention.kernels import KERNELS, Options
from pretrain.models.batch import Boundaries

_PARAGRAPHS = np.random.default_rng(0).lognormal(4.3, 0.9, 256).astype(int).clip(1, 510) + 2
CASES = {
    "64 × 1,024 tokens, 12 heads": ([1024] * 64, 12, Options(0.125)),
    "the same, with a window of 128": ([1024] * 64, 12, Options(0.125, reach=64)),
    "8 × 8,192 tokens, 12 heads": ([8192] * 8, 12, Options(0.125)),
    "64 × 512 tokens, 16 heads, dropout": ([512] * 64, 16, Options(0.125, dropout=0.1)),
    "256 paragraphs, 16 heads, dropout": (sorted(_PARAGRAPHS.tolist(), reverse=True), 16, Options(0.125, dropout=0.1)),
}


def milliseconds(function: Callable[[], object], calls: int = 10) -> float:
    function()
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    for _ in range(calls):
        function()
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) / calls


def both_passes(kernel: str, inputs: list[torch.Tensor], rows: Boundaries, options: Options) -> None:
    q, k, v, incoming = inputs
    torch.autograd.grad(KERNELS[kernel](q, k, v, rows, options), (q, k, v), incoming)


def main() -> None:
    print(f"{describe_machine()}\n| Sequences | `triton`, ms | `flash`, ms | Speed-up |\n| --- | --- | --- | --- |")
    for name, (lengths, heads, options) in CASES.items():
        rows = Boundaries(tuple(lengths), torch.tensor([0, *lengths], device="cuda").cumsum(0).int())
        inputs = [t.requires_grad_() for t in torch.randn(4, sum(lengths), heads, 64, device="cuda").bfloat16()]
        passes = [partial(both_passes, kernel, inputs, rows, options) for kernel in ("triton", "flash")]
        rounds = [[milliseconds(one) for one in passes] for _ in range(5)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {statistics.median(b / a for a, b in rounds):.1f}× |")


if __name__ == "__main__":
    main()
