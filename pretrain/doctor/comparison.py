"""Measuring differences, and making a check's outcome of them."""

from collections.abc import Mapping, Sequence

import torch

from pretrain.distributed import Ranks
from pretrain.doctor.report import Outcome


def largest_error(found: Sequence[float], expected: Sequence[float]) -> float:
    """Relative. It is NaN if a value is, and infinite if one is missing."""
    if len(found) != len(expected):
        return float("inf")
    ours, theirs = torch.tensor([found, expected], dtype=torch.float64)
    return (ours / theirs - 1).abs().max().item()


def tensor_error(found: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> float:
    """Relative, with all the tensors taken as one vector."""
    ours, theirs = (torch.cat([side[name].cpu().double().flatten() for name in expected]) for side in (found, expected))
    return ((ours - theirs).norm() / theirs.norm()).item()


def judge(subject: str, errors: Mapping[str, tuple[float, float]], remedy: str) -> Outcome:
    """`errors` has each quantity's error and its tolerance."""
    wrong = [name for name, (error, tolerance) in errors.items() if not error <= tolerance]
    parts = [
        f"{name} {error:.1e}" + f" (allowed: {tolerance:.0e})" * (name in wrong)
        for name, (error, tolerance) in errors.items()
    ]
    return f"{subject}: {', '.join(parts)}", remedy if wrong else ""


def worst_of_ranks(own: Outcome, ranks: Ranks) -> Outcome:
    """For a check that each rank makes on its own device."""
    outcomes = ranks.gather(own)
    if failed := [rank for rank, (_, remedy) in enumerate(outcomes) if remedy]:
        finding, remedy = outcomes[failed[0]]
        return f"{finding} ({ranks.name(failed)})", remedy
    return own
