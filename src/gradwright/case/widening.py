"""Run a function in float64 throughout, even where it casts down or holds narrow tensors of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.case.draws import Draws
from gradwright.case.tensors import is_inexact, tensors_in, wide_dtype

# Their tensor argument gives only a shape or a probability, so they can draw in any dtype.
_SAMPLERS = frozenset(
    [
        "rand",
        "randn",
        "rand_like",
        "randn_like",
        "randint",
        "randint_like",
        "bernoulli",
        "bernoulli_",
        "uniform_",
        "normal_",
        "exponential_",
        "cauchy_",
        "log_normal_",
        "geometric_",
        "random_",
        "multinomial",
        "poisson",
    ]
)


def is_random(op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Attention is tagged as random, and is so only with dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    return bool(_torch.named_arguments(op, args, kwargs).get("dropout_p", "attention" not in _torch.operator_name(op)))


def cast(value: Any, dtype: torch.dtype | None = None) -> Any:
    """Floating tensors and dtypes among an operator's arguments, in `dtype` or else in their widest form."""
    if isinstance(value, Tensor):
        return value.to(cast(value.dtype, dtype))
    if isinstance(value, torch.dtype):
        return dtype if dtype and (value.is_floating_point or value.is_complex) else wide_dtype(value)
    if type(value) in (list, tuple):
        return type(value)(cast(item, dtype) for item in value)
    if type(value) is dict:
        return {key: cast(item, dtype) for key, item in value.items()}
    return value


def jittered(tensor: Tensor, epsilon: float, draws: Draws) -> Tensor:
    """The tensor with errors as large as rounding to a dtype with this `epsilon` makes."""
    return tensor + (tensor * draws.like(tensor)).nan_to_num_(0, 0, 0).mul_(epsilon / 3)


class Widening(_torch.OperatorMode):
    """Random operators still draw in `draw_dtypes`, since PyTorch draws other numbers in another dtype.

    With `jitter = (epsilon, draws)`, each result gets the error that rounding would have given it, except for the
    results of the operators in `exact`.
    """

    def __init__(self, draw_dtypes: Sequence[torch.dtype | None], jitter: tuple[float, Draws] | None = None) -> None:
        super().__init__()
        self.intervened = False
        self.exact: frozenset[str] = frozenset()
        self._draw_dtypes = list(draw_dtypes)
        self._jitter = jitter

    def call(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or torch.Tag.inplace_view in op.tags or _writes_narrow(op, args, kwargs):
            return op(*args, **kwargs)
        if is_random(op, args, kwargs):
            self.intervened = True
            dtype = self._draw_dtypes.pop(0) if self._draw_dtypes else None
            if dtype and _torch.operator_name(op) in (*_SAMPLERS, "native_dropout"):
                return _draw(op, args, kwargs, dtype)
        inputs = tensors_in((args, kwargs))
        dtypes = [tensor.dtype for tensor in inputs] + [a for a in (*args, *kwargs.values()) if type(a) is torch.dtype]
        if any(dtype != wide_dtype(dtype) for dtype in dtypes):
            self.intervened = True
            args, kwargs = cast(args), cast(kwargs)
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype != wide_dtype(result.dtype):  # made in the default dtype
            self.intervened = True
            result = cast(result)
        if self._jitter and inputs and _torch.operator_name(op) not in self.exact:
            for tensor in tensors_in(result):
                if is_inexact(tensor) and tensor.layout == torch.strided and 0 not in tensor.stride():
                    tensor.copy_(jittered(tensor, *self._jitter))
        return result


def _writes_narrow(op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    names = _torch.written_names(op)
    arguments = _torch.named_arguments(op, args, kwargs) if names else {}
    return any(t.dtype != wide_dtype(t.dtype) for t in tensors_in([arguments.get(name) for name in names]))


def _draw(op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    if _torch.operator_name(op) == "native_dropout":
        values, probability, train = args
        _, mask = op(values.to(dtype), probability, train)
        return cast(values) * mask * (1 / (1 - probability) if train is not False and probability < 1 else 1), mask
    drawn = op(*cast(args, dtype), **cast(kwargs, dtype))
    return args[0].copy_(drawn) if "self" in _torch.written_names(op) else cast(drawn)
