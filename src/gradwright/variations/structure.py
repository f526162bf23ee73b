"""What a function may assume of an input, such as rows that sum to one. A variation keeps it true."""

import torch
from torch import Tensor

from gradwright.case.case import Case
from gradwright.case.tensors import is_hermitian, is_inexact

_LARGEST_MATRIX = 1024  # rows, up to which its eigenvalues are affordable


def like_original(values: Tensor, original: Tensor) -> Tensor:
    """`values` with the structure that `original` has, as far as its shape allows."""
    if not original.is_floating_point() or original.ndim == 0 or original.numel() < 2 or not values.numel():
        return values
    close = 4 * max(torch.finfo(original.dtype).eps, 1e-6)
    sample = original if original.numel() <= 1 << 16 or original.ndim < 3 else original[:1]
    if original.ndim >= 2 and original.shape[-1] == original.shape[-2] > 2 and values.shape[-1] == values.shape[-2]:
        is_uniform = bool((sample == sample.reshape(-1)[0]).all())
        if not is_uniform and is_hermitian(sample):
            values = _as_definite((values + values.mT) / 2, original)
        if not is_uniform and torch.equal(sample, sample.tril()):
            values = values.tril()
        if not is_uniform and torch.equal(sample, sample.triu()):
            values = values.triu()
    for dim in dict.fromkeys((original.ndim - 1, min(1, original.ndim - 1))):
        if original.shape[dim] > 1:
            first = original.movedim(dim, -1)[(0,) * (original.ndim - 1)].cpu().double()
            if abs(first.sum().item() - 1) < close and first.min() >= 0 and _all_one(sample.sum(dim), close):
                weights = values.abs() + (values.abs().sum(dim, keepdim=True) == 0)
                return weights / weights.sum(dim, keepdim=True)
            if abs(first.exp().sum().item() - 1) < close and _all_one(sample.exp().sum(dim), close):
                return values.log_softmax(dim)
            if abs(first.norm().item() - 1) < close and _all_one(sample.norm(dim=dim), close):
                weights = values + (values.abs().sum(dim, keepdim=True) == 0)
                return weights / weights.norm(dim=dim, keepdim=True)
    return values


def _as_definite(values: Tensor, original: Tensor) -> Tensor:
    """Positive definite, if the original is. A change of values that spoils this is taken back."""
    if original.shape[-1] > _LARGEST_MATRIX or not (original.isfinite().all() and values.isfinite().all()):
        return values
    floor, least = (torch.linalg.eigvalsh(matrix.cpu().double()).min().item() for matrix in (original, values))
    if floor <= 0 or least > floor / 1000:
        return values
    if values.shape == original.shape:
        return original
    return values + (floor - least) * torch.eye(values.shape[-1], dtype=values.dtype, device=values.device)


def _all_one(values: Tensor, close: float) -> bool:
    return bool(((values - 1).abs() < 2 * close).all())


def is_constant(values: Tensor) -> bool:
    """All ones or all zeros, as parameters start out."""
    if not is_inexact(values) or not values.numel():
        return False
    first = values.reshape(-1)[0]
    return first.item() in (0, 1) and bool((values == first).all())


def is_permutation(values: Tensor) -> bool:
    return (
        values.ndim == 1
        and _may_count(values)
        and len(values) > 2
        and sorted(values.tolist()) == list(range(len(values)))
    )


def are_offsets(values: Tensor, case: Case) -> bool:
    """Boundaries from 0 to a length, or the lengths between them. A kernel relies on their covering the input."""
    if values.ndim != 1 or not _may_count(values):
        return bool(total_length(values, case))
    listed = values.tolist()
    is_rising = listed[0] == 0 and listed == sorted(listed) and listed[-1] in _sizes(case) - {len(listed) - 1}
    return is_rising or bool(total_length(values, case))


def total_length(values: Tensor, case: Case) -> int:
    """The size that these integers add up to, if they look like the lengths of its segments, or else 0."""
    if not _may_count(values) or values.shape[-1] < 2 or values.min() < 0:
        return 0
    totals = set(values.sum(-1).flatten().tolist())
    is_plausible = len(totals) == 1 and not totals & {values.shape[-1], int(values.max())}
    return totals.pop() if is_plausible and totals <= _sizes(case) else 0


def _may_count(values: Tensor) -> bool:
    return values.dtype in (torch.int32, torch.int64) and values.ndim > 0 and 0 < values.numel() <= 1 << 16


def _sizes(case: Case) -> set[int]:
    return {size for operand in case.operands for size in operand.value.shape}
