"""Build the case for a user's example, from one watched forward pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradwright import _torch
from gradwright.case import conventions
from gradwright.case.accelerator import rounding_of
from gradwright.case.case import Case
from gradwright.case.draws import host_random_state, random_state_kept
from gradwright.case.operand import Operand
from gradwright.case.runaway import READS
from gradwright.case.subject import Subject, Traits, flatten, materialised
from gradwright.case.tensors import is_hermitian, is_inexact, same_values, tensors_in
from gradwright.case.undefined import writes_twice
from gradwright.case.widening import is_random

_SHARED = 1 << 19  # elements of a parameter, from which copying it for each run would take most of the time
_CHECK_INDICES = ("index", "index_select", "gather")
_FACTORIES = ("lift_fresh", "lift_fresh_copy")  # `torch.tensor` and `torch.from_numpy` end in these


@contextmanager
def surveyed(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    seed: int = 0,
    device: torch.device | None = None,
    autocast: Sequence[tuple[str, torch.dtype]] = (),
) -> Iterator[Case]:
    """The example as a case. On leaving, the user's state is as it was. Raises `Refused` if forward does not run."""
    with torch.inference_mode(False), torch.enable_grad():
        subject, operands, originals = flatten(materialised(function, args, kwargs), args, kwargs)
        subject.autocast = autocast
        case = Case(subject, tuple(operands), seed % 2**32)
        if device is not None:
            case = case.mapped(lambda value: value.to(device))
        with random_state_kept(case.devices):
            try:
                case = _survey(case, originals)
                with _one_thread() if subject.traits.races else nullcontext():
                    yield case
            finally:
                with suppress(torch.AcceleratorError):  # It must not hide why the device was lost.
                    subject.state.restore()


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Marks(NamedTuple):
    """What an in-place change leaves on a tensor."""

    version: int
    node: Node | None


class _Surveyor(_torch.OperatorMode):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.traits, self.state = subject.traits, subject.state
        self.outside: dict[int, Tensor] = {}  # tensors that existed before the call and were not passed to it
        self.own_storages: set[int] = set()
        self.unchecked: dict[int, Tensor] = {}  # its own integers, unless an operator has checked their range
        self._views: dict[int, Tensor] = {}

    def call(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _torch.operator_name(op)
        if name == "set_" and _in_triton_interpreter():  # It hands each tensor to the kernel this way.
            self.traits.is_interpreted = True
        else:
            self.traits.operators.add(name)
        self.traits.calls += 1
        self.traits.is_pointwise &= torch.Tag.pointwise in op.tags
        self.traits.reads += name in READS
        self.traits.has_custom_operator |= op.namespace not in ("aten", "prim", "profiler")
        for tensor in tensors_in((args, kwargs)):
            if _torch.storage_identity(tensor) not in self.own_storages and id(tensor) not in self._views:
                self._meet(tensor, is_new=name in _FACTORIES)
            if name in _CHECK_INDICES:
                self.unchecked.pop(id(tensor), None)
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self.state.keep_generator(value)
        result = op(*args, **kwargs)
        outputs = tensors_in(result)
        if outputs and outputs[0].is_cpu and not self.traits.races:
            self.traits.races = writes_twice(op, args, kwargs)
        for tensor in outputs:
            if not op.is_view and not _torch.written_names(op):
                self.own_storages.add(_torch.storage_identity(tensor))
            elif _torch.storage_identity(tensor) not in self.own_storages:
                self._views[id(tensor)] = tensor
            self.traits.epsilon = max(self.traits.epsilon, rounding_of(op, tensor))
        if is_random(op, args, kwargs):
            floats = [tensor for tensor in (*tensors_in(args), *outputs) if is_inexact(tensor)]
            self.traits.draw_dtypes.append(floats[0].dtype if floats else None)
        return result

    def _meet(self, tensor: Tensor, is_new: bool) -> None:
        if id(tensor) in self.outside or tensor.layout != torch.strided:
            return
        if tensor.dtype in (torch.int32, torch.int64) and tensor.ndim and tensor.numel():
            self.unchecked[id(tensor)] = tensor
        if is_new:
            self.own_storages.add(_torch.storage_identity(tensor))
        else:
            self.outside[id(tensor)] = tensor
            self.state.keep_tensor(tensor)


def _in_triton_interpreter() -> bool:
    return any(frame.f_globals.get("__name__") == "triton.runtime.interpreter" for frame, _ in walk_stack(None))


def _survey(case: Case, originals: list[Tensor]) -> Case:
    subject, traits = case.subject, case.subject.traits
    surveyor = _Surveyor(subject)
    before: dict[int, _Marks] = {}
    host_states = []

    def watched_call(*args: Any, **kwargs: Any) -> Any:
        passed = tensors_in((args, kwargs)) + [table[key] for table, key, _ in subject.members]
        surveyor.own_storages.update(map(_torch.storage_identity, passed))
        before.update((id(tensor), _Marks(_torch.version(tensor), tensor.grad_fn)) for tensor in passed)
        host_states.append(host_random_state())
        keeping = nn.modules.module.register_module_forward_pre_hook(lambda m, _: subject.state.keep_module(m))
        with keeping, _torch.uncompiled(), surveyor:
            return subject.function(*args, **kwargs)

    # Until we know better, forward may write to any argument.
    writable = [o.but(written=o.is_free and not o.overlaps) for o in case.operands]
    watched = subject.but(function=watched_call)
    run = case.but(operands=tuple(writable)).forward(call=watched.call)
    traits.draws_on_host = host_states[0] != host_random_state()
    traits.largest_index = max((int(tensor.max()) for tensor in surveyor.unchecked.values()), default=-1)
    traits.has_outputs = bool(run.outputs)
    traits.has_graph = any(output.requires_grad for output in run.outputs)
    traits.has_custom_function = bool(_torch.custom_functions(run.outputs))

    operands = [_as_seen(o, tensor, before[id(tensor)], traits) for o, tensor in zip(case.operands, run.tensors)]
    if traits.has_custom_function:
        traits.hermitian = frozenset(index for index in case.variables if _stays_hermitian(operands[index]))
    for index, original in enumerate(originals):
        if id(original) in surveyor.outside:
            subject.pinned[index] = original
    for leaf in _torch.graph_leaves(run.outputs):
        if id(leaf) in surveyor.outside and not any(leaf is original for original in originals):
            subject.pinned[len(operands)] = leaf
            operands.append(Operand.of(_captured_name(leaf, subject, operands), leaf, "captured"))
    subject.state.note_changes()
    subject.state.reset()
    for tensor in subject.pinned.values():
        subject.state.lend(tensor)
    subject.state.note_changes()
    return case.but(operands=tuple(operands))


def _as_seen(operand: Operand, tensor: Tensor, before: _Marks, traits: Traits) -> Operand:
    """The operand, with what forward did to its tensor."""
    is_declared = _torch.version(tensor) > before.version
    if traits.has_custom_function and before.node is not None and not traits.operators & conventions.OPERATORS:
        is_declared &= tensor.grad_fn is not before.node  # Without mark_dirty, only the version moves.
    operand = operand.but(written=is_declared or _is_running_statistic(operand, tensor))
    is_large = operand.role == "parameter" and operand.layout is None and tensor.numel() >= _SHARED
    return operand.but(shared=(operand.value, {})) if is_large and same_values(tensor, operand.value) else operand


def _stays_hermitian(operand: Operand) -> bool:
    """A solver may read one triangle of such a matrix, and its gradient then speaks only of Hermitian changes."""
    values = operand.value
    if operand.written or not operand.is_free or not is_hermitian(values):
        return False
    return bool(values.triu(1).any() and (values != values.flatten()[0]).any())


def _is_running_statistic(operand: Operand, tensor: Tensor) -> bool:
    """Batch normalisation and its kin update these without telling autograd."""
    candidate = operand.is_free and not operand.requires_grad and tensor.is_floating_point() and tensor.ndim <= 1
    return candidate and not same_values(tensor, operand.value)


def _captured_name(tensor: Tensor, subject: Subject, operands: list[Operand]) -> str:
    taken = {operand.name for operand in operands}
    modules = subject.state.modules.values()
    names = (name for module in modules for name, p in module.named_parameters() if p is tensor and name not in taken)
    return next(names, f"captured[{sum(operand.role == 'captured' for operand in operands)}]")
