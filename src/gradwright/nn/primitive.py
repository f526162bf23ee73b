"""How a computation joins PyTorch. No one mechanism serves eager, `torch.compile` and `torch.func` alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function

from gradwright.nn import _torch
from gradwright.nn.backends import PLAIN_TYPES, module_of

_library = torch.library.Library("gradwright", "DEF")
_is_grad_enabled = torch.is_grad_enabled
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


class Primitive:
    """A function whose last argument names a backend.

    Its `definition` is written in PyTorch operators and the passes of `portable`. A backend may replace those passes,
    or the whole primitive with a function of the same name. A primitive without a `derivative` is differentiated
    through its definition, which is how every order above the hand-written ones comes about.
    """

    def __init__(self, definition: Callable[..., Any], schema: str, opaque: bool, takes_gradient: bool) -> None:
        self._takes_gradient = takes_gradient
        self.definition = definition
        self._opaque = opaque  # whether the compiler must keep out even of the portable form
        self._function: Any = None
        self._kernels: dict[str, Callable[..., Any]] = {}
        self._name = name = definition.__name__.strip("_")
        _library.define(name + schema)
        _library.impl(name, self._as_operator(self._run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"gradwright::{name}", self._as_operator(self._plain), lib=_library)
        self._operator = getattr(torch.ops.gradwright, name).default

    def differentiate(self, save: Callable[..., None], derivative: Callable[..., Any]) -> None:
        """`save(ctx, inputs, output)` and `derivative(ctx, *grads)`, as `torch.library.register_autograd` has them."""
        run = self._run

        def forward(ctx: Any, *args: Any) -> Any:
            output = run(*args)
            save(ctx, args, output)
            return output

        name = self._name.title().replace("_", "")
        function = type(name, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(derivative)})
        self._function = super(Function, function)  # `Function.apply` adds only functorch
        torch.library.register_autograd(self._operator, derivative, setup_context=save, lib=_library)

    def __call__(self, *args: Any) -> Any:
        is_recorded = self._takes_gradient and _is_grad_enabled()
        if _torch.is_transformed() or (is_recorded and self._function is None):
            return self._plain(*args)
        # A tracer sees nothing of a kernel that writes through a pointer, so it is handed an operator.
        if _is_dynamo_compiling() or _torch.count_dispatch_modes():
            if self._opaque or args[-1] != "portable":
                return self._operator(*args)
            if _is_dynamo_compiling():
                return self.definition(*args)
        elif type(args[0]) not in PLAIN_TYPES:
            args = (*args[:-1], "portable")
        return self._function.apply(*args) if is_recorded else self._run(*args)

    def _plain(self, *args: Any) -> Any:
        return self.definition(*args[:-1], "portable")

    def _run(self, *args: Any) -> Any:
        backend = args[-1]
        if backend not in self._kernels:
            self._kernels[backend] = getattr(module_of(backend), self._name, self.definition)
        return self._kernels[backend](*args)

    @staticmethod
    def _as_operator(function: Callable[..., Any]) -> Callable[..., Any]:
        def operator(*args: Any) -> Any:
            with torch.no_grad():
                output = function(*args)
            if not isinstance(output, tuple):
                return output
            return tuple(args[0].new_empty(0) if tensor is None else tensor for tensor in output)

        return operator


def primitive(
    schema: str, opaque: bool = False, takes_gradient: bool = True
) -> Callable[[Callable[..., Any]], Primitive]:
    return lambda definition: Primitive(definition, schema, opaque, takes_gradient)
