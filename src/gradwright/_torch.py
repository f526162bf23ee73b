"""Every use that the checker makes of PyTorch's private API."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])
Operator = torch._ops.OpOverload
TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_flatten_with_path = _pytree.tree_flatten_with_path
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_unflatten = _pytree.tree_unflatten
keystr = _pytree.keystr
current_node = torch._C._current_autograd_node
next_node_number = torch._C._autograd._get_sequence_nr
without_modes = _disable_current_modes
MODULE_CALL = torch.nn.Module._call_impl.__code__
ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__
_is_checkpoint_valid = torch.autograd._is_checkpoint_valid
legacy_vmap = torch._vmap_internals._vmap  # the one that `is_grads_batched` uses


def never_compiled(function: F) -> F:
    """Dynamo passes over the function and all that it calls. `torch.compiler.disable` takes seconds to import."""
    frames: Any = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return function


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled functions run eagerly, and so show their operators. None exists until Dynamo has been imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


class OperatorMode(TorchDispatchMode):
    """Sees every operator call below autograd, and leaves compiled code compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping imports Dynamo, which takes seconds.

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, Operator):
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {})

    def call(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def operator_name(op: Operator) -> str:
    """`add_` for `aten.add_.Tensor`. Any other keeps its namespace, so that it is never taken for a built-in one."""
    return op._opname if op.namespace == "aten" else op._name


def named_arguments(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs


@cache
def written_names(op: Operator) -> set[str]:
    """The arguments that an operator declares that it writes to."""
    if not op._schema.is_mutable:
        return set()
    return {a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write}


def version(tensor: Tensor) -> int:
    """How many in-place changes autograd knows of."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Some derivatives return zeros that have no memory, and cannot be written to."""
    return tensor._is_zerotensor()


def storage_identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def grad(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Sequence[Tensor],
    retain_graph: bool = False,
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad` with `allow_unused`, without the second that it spends importing SymPy."""
    keep = retain_graph or create_graph
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(grad_outputs), keep, create_graph, tuple(inputs), True, accumulate_grad=False
    )


@contextmanager
def nested_backward_allowed() -> Iterator[None]:
    """Code that writes to `.grad` in its backward asks this flag, and refuses to run under `grad`."""
    autograd: Any = torch.autograd
    autograd._is_checkpoint_valid = lambda: True
    try:
        yield
    finally:
        autograd._is_checkpoint_valid = _is_checkpoint_valid


def make_dual(primal: Tensor, tangent: Tensor, level: int) -> Tensor:
    """`forward_ad.make_dual`, without the second that it spends loading TorchScript."""
    return torch._VF._make_dual(primal, tangent, level=level)


def undefined_grad(output: Tensor) -> Tensor:
    """The output, through a node that hands back an undefined gradient."""
    return torch._C._functions.UndefinedGrad()(output)  # type: ignore[return-value]


def graph_nodes(outputs: Iterable[Tensor]) -> Iterator[Node]:
    pending = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending.extend(parent for parent, _ in node.next_functions)


def graph_leaves(outputs: Iterable[Tensor]) -> list[Tensor]:
    return [node.variable for node in graph_nodes(outputs) if isinstance(node, torch._C._functions.AccumulateGrad)]  # type: ignore[attr-defined]


def custom_functions(outputs: Iterable[Tensor]) -> list[type[torch.autograd.Function]]:
    nodes = graph_nodes(outputs)
    return [node._forward_cls for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)]  # type: ignore[attr-defined]


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def has_out_of_tree_device() -> bool:
    return torch._C._get_privateuse1_backend_name() != "privateuseone"


def node_number(node: Node) -> int:
    return node._sequence_nr()


@contextmanager
def custom_functions_intercepted(intercept: Callable[..., Any]) -> Iterator[None]:
    """Calls `intercept(cls, node, run, args)` in place of each `forward` that runs with gradients enabled.

    `apply` cannot be patched: it is C from PyTorch 2.16 on, and an alias such as `f = Fn.apply` keeps the original.
    But however it is called, it makes the node and then looks up `forward`.
    """
    functions: Any = torch.autograd.function
    latest = threading.local()

    @never_compiled
    def on_node(node: Any) -> None:
        latest.node = node if torch.is_grad_enabled() else None

    @never_compiled
    def on_lookup(cls: Any, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name != "forward" or type(node := vars(latest).pop("node", None)) is not cls._backward_cls:
            return found
        start = not functions._is_setup_context_defined(cls.setup_context)  # whether the node comes first, as ctx

        @never_compiled
        def forward(*args: Any) -> Any:
            return intercept(cls, node, lambda: found(*args), args[start:])

        return forward

    functions.BackwardCFunction.__init__, functions.FunctionMeta.__getattribute__ = on_node, on_lookup
    try:
        yield
    finally:
        del functions.BackwardCFunction.__init__, functions.FunctionMeta.__getattribute__


def is_transform_level(cls: type) -> bool:
    """Whether `torch.func.grad` or its kin made this function. Its forward applies the real one to plain tensors."""
    return not issubclass(cls, torch.autograd.Function)


def before_vmap(cls: Any) -> type:
    """The function that `vmap` made this one from, or else itself."""
    while cls.__name__.startswith("Vmapped") and cls.forward.__module__.startswith("torch."):
        cls = inspect.getclosurevars(cls.forward).nonlocals["autograd_function"]
    return cls


def wrapped_operator(cls: Any, args: tuple[Any, ...]) -> tuple[Operator, tuple[Any, ...], dict[str, Any]] | None:
    """The call of a custom operator, if `cls` is the function that `register_autograd` made for it."""
    if not cls.__name__.startswith("GeneratedBackwardFor"):
        return None
    captured = inspect.getclosurevars(cls.forward).nonlocals
    op = inspect.getclosurevars(captured.get("orig_forward", cls.forward)).nonlocals.get("op")
    if not isinstance(op, Operator):
        return None
    if hasattr(args[-1], "input_spec"):  # It takes lists of tensors.
        args = tuple(tree_unflatten(list(args[:-1]), args[-1].input_spec))
    return op, args[:-1], args[-1].keyword_only_args


@contextmanager
def ordinary_dispatch() -> Iterator[None]:
    """Brings back the layers that a mode runs below, which decompose `to` and resolve a lazy conjugate."""
    keys: Any = torch._C.DispatchKey
    with ExitStack() as stack, torch.no_grad():
        for key in (keys.AutogradFunctionality, keys.Conjugate, keys.Negative, keys.ZeroTensor):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


OPERATOR_DATABASE = "torch.testing._internal.common_methods_invocations"


def operator_databases() -> tuple[Any, Any]:
    return import_module(OPERATOR_DATABASE).op_db, import_module("torch.testing._internal.common_modules").module_db
