"""The callable under test, as a function of a flat list of tensors."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradwright import _torch
from gradwright.case.draws import random_state_kept
from gradwright.case.operand import Operand, Record, Role
from gradwright.case.state import OutsideState
from gradwright.case.tensors import tensors_in


@dataclass(frozen=True)
class Slot:
    """Stands for the operand at `index` among the flattened arguments."""

    index: int


@dataclass(eq=False)
class Traits:
    """What one watched forward pass showed."""

    operators: set[str] = field(default_factory=set)
    has_custom_operator: bool = False
    has_custom_function: bool = False
    is_interpreted: bool = False  # whether a kernel ran in Triton's interpreter
    has_outputs: bool = False  # that are tensors
    has_graph: bool = False  # whether any output requires a gradient
    draw_dtypes: list[torch.dtype | None] = field(default_factory=list)  # of each random operator, in order
    draws_on_host: bool = True
    epsilon: float = 0.0  # of the narrowest dtype computed in
    calls: int = 0  # of operators
    is_pointwise: bool = True
    races: bool = False  # whether a CPU operator assigns twice to one place, which repeats only on one thread
    reads: int = 0  # of a tensor's value by Python
    hidden_epsilon: float = 0.0  # of a cast that shows only in the differences
    hermitian: frozenset[int] = frozenset()  # operands that backward takes to stay Hermitian, as `cholesky` does
    largest_index: int = -1  # in the integer tensors that the function holds itself

    @property
    def is_random(self) -> bool:
        return bool(self.draw_dtypes) or self.draws_on_host


@dataclass(eq=False)
class Subject(Record):
    function: Callable[..., Any]
    leaves: list[Any]
    structure: _torch.TreeSpec
    members: list[tuple[dict[str, Any], str, int]]  # a module's table, the key in it, and the operand
    state: OutsideState
    traits: Traits = field(default_factory=Traits)
    # Operands that the function reaches by itself, as through a closure. The user's tensor then takes our values.
    pinned: dict[int, Tensor] = field(default_factory=dict)
    autocast: Sequence[tuple[str, torch.dtype]] = ()  # entered for forward alone, as in training

    def arguments(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = [tensors[leaf.index] if isinstance(leaf, Slot) else leaf for leaf in self.leaves]
        return _torch.tree_unflatten(leaves, self.structure)

    def call(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Modules keep the tensors until the state is reset, since backward may run their code again."""
        for table, key, index in self.members:
            table[key] = tensors[index]
        args, kwargs = self.arguments(tensors)
        if not self.autocast:
            return tensors_in(self.function(*args, **kwargs))
        with ExitStack() as stack:
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            return tensors_in(self.function(*args, **kwargs))

    def standing_in(self, function: Callable[..., Any], operands: Sequence[Operand]) -> "Subject":
        """Another function of the same arguments. A module shares our parameters and buffers, by name or in order."""
        members = list(self.members)
        if (module := module_of(function)) is not None:
            self.state.keep_module(module)
            for role, named in (("parameter", module.named_parameters()), ("buffer", module.named_buffers())):
                ours = {operand.name: i for i, operand in enumerate(operands) if operand.role == role}
                theirs = dict(named)
                if not theirs.keys() & ours.keys():
                    ours = dict(zip(theirs, ours.values()))
                index_of = {
                    id(tensor): ours[name]
                    for name, tensor in theirs.items()
                    if name in ours and tensor.shape == operands[ours[name]].value.shape
                }
                members += _members(module, index_of)
        return self.but(function=function, members=members)


def module_of(function: Any) -> nn.Module | None:
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def flatten(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Subject, list[Operand], list[Tensor]]:
    """The subject, its operands, and the user's tensor behind each. A tensor that appears twice is one operand."""
    operands: list[Operand] = []
    originals: list[Tensor] = []
    index_of: dict[int, int] = {}

    def enrol(name: str, tensor: Tensor, role: Role) -> Slot:
        if id(tensor) not in index_of:
            index_of[id(tensor)] = len(operands)
            operands.append(Operand.of(name, tensor, role))
            originals.append(tensor)
        return Slot(index_of[id(tensor)])

    names = _positional_names(function, len(args))
    found, structure = _torch.tree_flatten_with_path((tuple(args), dict(kwargs)))
    modules = {"": module} if (module := module_of(function)) is not None else {}
    leaves = []
    for (_, top, *path), leaf in found:
        name = (top.key if hasattr(top, "key") else names[top.idx]) + _torch.keystr(tuple(path))  # type: ignore[attr-defined]
        if isinstance(leaf, nn.Module):
            modules[name] = leaf
        leaves.append(enrol(name, leaf, "argument") if isinstance(leaf, Tensor) else leaf)

    state, members = OutsideState(), []
    for prefix, module in modules.items():
        state.keep_module(module)
        for name, parameter in module.named_parameters(prefix):
            enrol(name, parameter, "parameter")
        for name, buffer in module.named_buffers(prefix):
            enrol(name, buffer, "buffer")
        members += _members(module, index_of)
    return Subject(function, leaves, structure, members, state), operands, originals


def materialised(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """A module with lazy parameters is checked through a copy that has run once."""
    if not isinstance(function, nn.Module) or not any(map(nn.parameter.is_lazy, function.parameters())):
        return function
    function = copy.deepcopy(function)
    args, kwargs = _torch.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, (args, kwargs))
    with random_state_kept(set()):
        function(*args, **kwargs)
    return function


def name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):
        return f"{owner.__name__}.{function.__name__}"
    return getattr(function, "__name__", type(function).__name__)


def _members(module: nn.Module, index_of: dict[int, int]) -> list[tuple[dict[str, Any], str, int]]:
    tables = [table for child in module.modules() for table in _torch.tensor_tables(child)]
    return [(table, key, index_of[id(t)]) for table in tables for key, t in table.items() if id(t) in index_of]


def _positional_names(function: Any, count: int) -> list[str]:
    owner = getattr(function, "__self__", None)
    is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    target = owner.forward if is_apply else function.forward if isinstance(function, nn.Module) else function  # type: ignore[union-attr]
    if isinstance(function, _torch.Operator):
        return list(_torch.named_arguments(function, (None,) * count, {}))
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # Built-in functions have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if is_apply and owner.setup_context is torch.autograd.Function.setup_context:  # type: ignore[union-attr]
        del names[:1]  # the ctx
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def autocast_state() -> list[tuple[str, torch.dtype]]:
    return [
        (kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda", "mps") if torch.is_autocast_enabled(kind)
    ]
