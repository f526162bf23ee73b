"""From each program's sums of losses and of weights to the loss, in a fixed order."""

from functools import lru_cache

import triton.language as tl
from torch import Tensor

from gradwright.nn.gpu.launch import Launch, Value, inline, kernel, loop, run
from gradwright.nn.gpu.tiles import PLANS, load, store


def finish(partial: Tensor | None, loss: Tensor, weights: Tensor | None, reduction: str) -> None:
    """After a kernel that called `hand_in` with the same tensors."""
    if partial is not None:
        run(_plan(partial.shape[1], int(reduction == "mean")), (partial, loss, weights))


@lru_cache(PLANS)
def _plan(count: int, is_mean: int) -> list[Launch]:
    return [Launch(_finish, 1, count, is_mean, 8192, warps=16)]


@inline
def hand_in(partial: Value, loss: Value, weights: Value, own_loss: Value, own_weight: Value, is_mean: Value) -> None:
    """`partial` is [2, programs]. A lone program has None for it, and needs no second launch."""
    if partial is None:
        if is_mean != 0:
            own_loss = tl.where(own_weight == 0, float("nan"), own_loss.to(tl.float64) / own_weight).to(own_loss.dtype)
        store(loss, own_loss, None)
        if weights is not None:
            tl.store(weights, own_weight)
    else:
        tl.store(partial + tl.program_id(0), own_loss)
        tl.store(partial + tl.num_programs(0) + tl.program_id(0), own_weight)


@kernel()
def _finish(partial: Value, loss: Value, weights: Value, count: Value, is_mean: Value, BLOCK: tl.constexpr) -> None:
    losses = tl.full((BLOCK,), 0, partial.dtype.element_ty)
    masses = losses
    for done in loop(0, count, BLOCK):
        i = done + tl.arange(0, BLOCK)
        losses += load(partial + i, i < count)
        masses += load(partial + count + i, i < count)
    hand_in(None, loss, weights, tl.sum(losses, 0), tl.sum(masses, 0), is_mean)
