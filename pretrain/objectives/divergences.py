"""KL divergences from a teacher. Each has its gradient at once, a block at a time, and keeps no probabilities."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pretrain.models.batch import Boundaries

_CPU_BLOCK, _GPU_BLOCK = 1 << 19, 1 << 26


def logit_divergence(student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """Summed over the rows, and times the square of the temperature, so that its gradient hardly depends on that."""
    gradient, total = _gradient_for(student), student.new_zeros((), dtype=torch.float32)
    rows = max(8, _block(student) // student.shape[1])
    with _in_fp32(student):
        for own, wanted, part in zip(student.split(rows), teacher.split(rows), gradient.split(rows), strict=True):
            divergence, difference = _compare(own.float() / temperature, wanted.float() / temperature)
            total += divergence
            part.copy_(difference.mul_(temperature))
    return _WithGradient.apply(student, total * temperature**2, gradient)


def relation_divergence(student: torch.Tensor, teacher: torch.Tensor, rows: Boundaries, heads: int) -> torch.Tensor:
    """Between the softmaxes of each token's scaled dot products with the tokens of its sequence.

    Both have a row for each token, which is split into `heads`. It is summed over tokens and averaged over heads.
    """
    gradient, total = _gradient_for(student), student.new_zeros((), dtype=torch.float32)
    sizes = [count * length for count, length in rows.runs]
    with _in_fp32(student):
        for (count, length), *runs in zip(
            rows.runs, *(t.split(sizes) for t in (student, teacher, gradient)), strict=True
        ):
            # [sequences, heads, tokens, size]. A block has some sequences, or some heads of a long one.
            views = [run.unflatten(0, (count, length)).unflatten(2, (heads, -1)).transpose(1, 2) for run in runs]
            matrices = max(1, _block(student) // length**2)
            for block in zip(*(view.split(max(1, matrices // heads)) for view in views), strict=True):
                for own, wanted, part in zip(*(view.split(matrices, 1) for view in block), strict=True):
                    own, wanted = own.float().contiguous(), wanted.float().contiguous()
                    scaled = own * own.shape[-1] ** -0.5
                    divergence, difference = _compare(scaled @ own.mT, wanted * wanted.shape[-1] ** -0.5 @ wanted.mT)
                    total += divergence
                    part.copy_((difference @ scaled + difference.mT @ scaled) / heads)
    return _WithGradient.apply(student, total / heads, gradient)


def _compare(student: torch.Tensor, teacher: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed divergence of two sets of scores, and its gradient for the student's."""
    own, wanted = student.log_softmax(-1), teacher.log_softmax(-1)
    probabilities = wanted.exp()
    return wanted.sub_(own).mul_(probabilities).sum(), own.exp_().sub_(probabilities)


@contextmanager
def _in_fp32(values: torch.Tensor) -> Iterator[None]:
    """Without a graph, and without autocast, which would round the dot products."""
    with torch.no_grad(), torch.autocast("cpu" if values.is_meta else values.device.type, enabled=False):
        yield


def _gradient_for(student: torch.Tensor) -> torch.Tensor:
    """In fp16, small values would vanish before the loss scale reaches them."""
    return student.new_empty(student.shape, dtype=torch.float32 if student.dtype == torch.float16 else student.dtype)


def _block(values: torch.Tensor) -> int:
    return _CPU_BLOCK if values.is_cpu else _GPU_BLOCK


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _input: torch.Tensor, loss: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.saved_tensors[0] * gradients[0], None, None
