"""A subject at one example, and its forward and backward passes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.case import accelerator, conventions
from gradwright.case.draws import Draws, seed_generators
from gradwright.case.operand import Operand, Record
from gradwright.case.runaway import LoopGuard, Runaway
from gradwright.case.subject import Subject
from gradwright.case.tensors import all_finite, dense, epsilon, is_inexact, wide_dtype
from gradwright.case.watch import current_watcher
from gradwright.case.widening import Widening
from gradwright.errors import describe

Shifts = Mapping[int, tuple[Tensor, float]]
Mode = AbstractContextManager[object]
Call = Callable[[list[Tensor]], list[Tensor]]
Cotangents = tuple[Operand | None, ...]


class Refused(Exception):
    """Forward does not take this case, which is no fault."""


class Broken(Exception):
    """Backward raised after forward returned, or either of them ended or stalled the process."""

    def __init__(self, case: "Case", symptom: Literal["raises", "crash", "hang"], message: str) -> None:
        super().__init__(message)
        self.case, self.symptom = case, symptom


@dataclass(eq=False)
class Case(Record):
    subject: Subject
    operands: tuple[Operand, ...]
    seed: int = 0
    resized: frozenset[int] = frozenset()  # the operands whose shape is not that of the user's example
    changes: tuple[str, ...] = ()  # how else it differs
    cotangents: Cotangents | None = None  # a grad_output for each output in use; drawn when missing
    # A higher order is the function (inputs, grad_outputs) -> gradients. Each level gives the number of operands
    # before it, and the outputs that the following operands are the grad_outputs of.
    levels: tuple[tuple[int, tuple[int, ...]], ...] = ()
    wide: Literal["", "inputs", "throughout"] = ""  # what is cast to float64
    exact: bool = False  # whether PyTorch's documented departures from the derivative are undone

    @property
    def order(self) -> int:
        return len(self.levels) + 1

    @property
    def variation(self) -> tuple[str, ...]:
        resized = [self.operands[index] for index in sorted(self.resized)]
        return (*(f"{o.name} of shape {'x'.join(map(str, o.value.shape))}" for o in resized), *self.changes)

    @property
    def variables(self) -> list[int]:
        """The operands that get a gradient."""
        return [i for i, operand in enumerate(self.operands) if operand.requires_grad and operand.same_as is None]

    @property
    def epsilon(self) -> float:
        """Of the narrowest dtype that the user's computation rounds to."""
        return max([self.subject.traits.epsilon, *(epsilon(operand.value.dtype) for operand in self.operands)])

    @property
    def size(self) -> int:
        return sum(operand.value.numel() for operand in self.operands)

    @property
    def devices(self) -> set[torch.device]:
        return {operand.value.device for operand in self.operands if not operand.value.is_cpu}

    def varied(self, label: str, replaced: Mapping[int, Operand] | None = None) -> "Case":
        """The case with some operands replaced. Its grad_outputs are then drawn afresh."""
        changes = (*self.changes, label) if label else self.changes
        if replaced is None:
            return self.but(changes=changes)
        operands = tuple(replaced.get(i, operand) for i, operand in enumerate(self.operands))
        return self.but(changes=changes, operands=operands, cotangents=None)

    def mapped(self, change: Callable[[Tensor], Tensor], only: Sequence[int] | None = None) -> "Case":
        """The case with `change` applied to the values of every grad_output, and of all operands or only some."""
        cotangents = self.cotangents and tuple(c and c.but(value=change(c.value)) for c in self.cotangents)
        pairs = enumerate(self.operands)
        operands = tuple(o.but(value=change(o.value)) if only is None or i in only else o for i, o in pairs)
        return self.but(operands=operands, cotangents=cotangents)

    def next_order(self) -> "Case":
        """The function whose outputs are this case's gradients."""
        cotangents = self.forward().cotangents() if self.cotangents is None else self.cotangents
        used = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}
        return self.but(
            operands=(*self.operands, *(cotangent.but(requires_grad=True) for cotangent in used.values())),
            levels=(*self.levels, (len(self.operands), tuple(used))),
            cotangents=None,
        )

    def evaluate(self) -> "Result":
        return self.forward().backward()

    def forward(self, shifts: Shifts | None = None, mode: Mode | None = None, call: Call | None = None) -> "Run":
        """Run on fresh tensors, moved by `shifts`. `mode` replaces the widening mode, and `call` the subject's."""
        self.announce("forward")
        try:
            self.subject.state.reset()
            seed_generators(self.seed, self.devices, self.subject.traits.draws_on_host)
            leaves, tensors = self._tensors(shifts or {})
            with self.loop_guard(), self._device_guard(), mode or self.widening():
                outputs = self._outputs(leaves, tensors, call or self.subject.call)
            accelerator.wait_for(self.devices)
            return Run(self, leaves, tensors, outputs)
        except Exception as error:
            self.require_devices("Forward")
            raise Refused(describe(error)) from error

    def _tensors(self, shifts: Shifts) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors to differentiate by, and those to pass. They differ where forward writes to its input."""
        leaves: list[Tensor] = []
        tensors: list[Tensor] = []
        for index, operand in enumerate(self.operands):
            if operand.same_as is not None:
                leaf, tensor = leaves[operand.same_as], tensors[operand.same_as]
            else:
                dtype = wide_dtype(operand.value.dtype) if self.wide else None
                leaf = tensor = operand.fresh(dtype, shifts.get(index))
                if index in self.subject.pinned:
                    self.subject.pinned[index].data = leaf
                    leaf = tensor = self.subject.pinned[index]
                elif operand.requires_grad and operand.written and operand.role == "argument":
                    leaf = tensor.clone().requires_grad_()
                    tensor = tensor.detach().copy_(leaf)
                elif operand.requires_grad:
                    leaf.requires_grad_()
            leaves.append(leaf)
            tensors.append(tensor)
        return leaves, tensors

    def _outputs(self, leaves: list[Tensor], tensors: list[Tensor], call: Call) -> list[Tensor]:
        rewrite = self.exact and self.subject.traits.operators & conventions.OPERATORS
        for index in self.subject.traits.hermitian if self.exact else ():
            tensors[index] = (tensors[index] + tensors[index].mH) / 2
        with conventions.Conventions() if rewrite else nullcontext():
            outputs = [dense(output) for output in call(tensors)]
        for count, used in self.levels:
            inputs = [leaves[i] for i in self.variables if i < count]
            gradients = pull_back([outputs[i] for i in used], tensors[count:], inputs, create_graph=True)
            outputs = [dense(torch.zeros_like(x) if g is None else g) for g, x in zip(gradients, inputs)]
        return outputs

    def widening(self) -> Mode:
        return Widening(self.subject.traits.draw_dtypes) if self.wide == "throughout" else nullcontext()

    def loop_guard(self) -> Mode:
        reads = self.subject.traits.reads
        return LoopGuard(reads) if reads > 2 and self.variation else nullcontext()

    def _device_guard(self) -> Mode:
        is_at_risk = self.subject.traits.operators & accelerator.ASSERTING and self.devices
        return accelerator.Rehearsal() if is_at_risk else nullcontext()

    def require_devices(self, phase: str) -> None:
        accelerator.require_alive(self.devices, f"{phase} ({', '.join(self.variation) or 'on the example as given'})")

    def announce(self, phase: str) -> None:
        if (watcher := current_watcher()) is not None:
            devices = sorted(map(str, self.devices))
            ending = watcher(repr((phase, self.variation, self.order, self.wide, devices)))
            if ending is not None and phase == "forward" and "device-side assert" in ending:
                raise Refused(ending)  # A kernel has no other way to refuse.
            if ending is not None:
                raise Broken(self, "hang" if ending.startswith("did not") else "crash", f"{phase} {ending}")


@dataclass(eq=False)
class Result(Record):
    case: Case  # with the grad_outputs that were used
    outputs: list[Tensor]
    gradients: dict[int, Tensor]  # by operand
    unused: frozenset[int] = frozenset()  # operands for which autograd gave no gradient at all


@dataclass(eq=False)
class Run:
    """A forward pass, with its graph."""

    case: Case
    leaves: list[Tensor]
    tensors: list[Tensor]
    outputs: list[Tensor]

    def cotangents(self) -> Cotangents:
        """The case's grad_outputs, or random ones that give no weight to an element that is not finite."""
        if self.case.cotangents is not None:
            return self.case.cotangents
        draws = Draws(self.case.seed, "grad_output", self.case.order)
        cotangents: list[Operand | None] = []
        for index, output in enumerate(self.outputs):
            # A gradient always depends on its grad_output, so at higher orders a detached output is judged too.
            if output.requires_grad or (self.case.levels and is_inexact(output)):
                value = draws.like(output)
                if not all_finite(output.detach()):
                    value = value.where(output.isfinite(), 0)
                name = "grad_" * self.case.order + ("output" if len(self.outputs) == 1 else f"outputs[{index}]")
                cotangents.append(Operand(name, value, role="grad_output"))
            else:
                cotangents.append(None)
        return tuple(cotangents)

    def grad_outputs(self, cotangents: Cotangents) -> dict[int, Tensor]:
        shapes = [output.shape for output in self.outputs]
        if len(cotangents) != len(shapes) or any(c and c.value.shape != s for c, s in zip(cotangents, shapes)):
            raise Refused("the outputs changed their shape")
        return {i: c.fresh(self.outputs[i].dtype) for i, c in enumerate(cotangents) if c is not None}

    def backward(
        self, grad_outputs: dict[int, Tensor] | None = None, retain_graph: bool = False, mode: Mode | None = None
    ) -> Result:
        cotangents = self.cotangents()
        case = self.case.but(cotangents=cotangents)
        if grad_outputs is None:
            grad_outputs = self.grad_outputs(cotangents)
        variables = case.variables
        outputs, inputs = [self.outputs[i] for i in grad_outputs], [self.leaves[i] for i in variables]
        case.announce("backward")
        try:
            with case.loop_guard(), mode or case.widening():
                found = pull_back(outputs, list(grad_outputs.values()), inputs, retain_graph=retain_graph)
            accelerator.wait_for(case.devices)
        except Runaway as error:
            raise Refused(str(error)) from error
        except Exception as error:
            case.require_devices("Backward")
            raise Broken(case, "raises", describe(error)) from error
        gradients = {
            i: case.operands[i].elements(torch.zeros_like(x) if gradient is None else gradient.detach())
            for i, x, gradient in zip(variables, inputs, found)
        }
        unused = frozenset(i for i, gradient in zip(variables, found) if gradient is None)
        return Result(case, [output.detach() for output in self.outputs], gradients, unused)


def pull_back(
    outputs: Sequence[Tensor], grad_outputs: Sequence[Tensor], inputs: Sequence[Tensor], **options: bool
) -> Sequence[Tensor | None]:
    pairs = [(output, grad) for output, grad in zip(outputs, grad_outputs) if output.requires_grad]
    if not pairs or not inputs:
        return [None] * len(inputs)
    live, grads = zip(*pairs)
    if options.get("create_graph"):
        return _torch.grad(live, inputs, grads, **options)
    # A checkpoint or a reversible layer calls `backward()` in its own, and so leaves some of the gradient in `.grad`.
    with _torch.nested_backward_allowed():
        found = list(_torch.grad(live, inputs, grads, **options))
    for index, x in enumerate(inputs):
        if x.is_leaf and x.grad is not None:
            found[index], x.grad = x.grad if (direct := found[index]) is None else direct + x.grad, None
    return found
