"""Puts each custom function and custom operator to the oracle, on what it really saw."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradwright import _torch
from gradwright.auditing.calls import Call, departure, fingerprint
from gradwright.auditing.operators import Watcher, nonfinite_fault, signature, snapshot
from gradwright.auditing.places import Place
from gradwright.case.case import Broken, Case, Refused
from gradwright.case.operand import Operand
from gradwright.case.subject import autocast_state, flatten
from gradwright.case.survey import surveyed
from gradwright.case.tensors import tensors_in
from gradwright.engine import examine
from gradwright.exam import Settings
from gradwright.report.model import OperatorOutcome

_KEPT_IN_MEMORY = 1 << 14  # elements; a larger input waits for backward on disk, so memory does not grow with depth
_NO_BACKWARD = "its backward did not run"


class Interceptor:
    def __init__(self, watcher: Watcher, folder: Path) -> None:
        self._watcher, self._ledger, self._places = watcher, watcher.ledger, watcher.places
        self._files = (folder / f"{number}.pt" for number in count())
        self._done: set[Any] = set()
        self._wanted: set[int] = set()  # the arguments of the next call by which `torch.func` differentiates
        self._is_judging = False
        self._is_open = True

    def close(self) -> None:
        """Hooks stay on any graph that outlives the audit, and must then do nothing."""
        self._is_open = False

    def __call__(self, cls: type, node: Any, run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        if self._is_judging or torch.compiler.is_compiling():
            return run()
        if _torch.is_transform_level(cls):
            return self._through_transform(run, args)
        place = self._places.here()
        self._places.remember(_torch.node_number(node), place)
        flat, (wanted, self._wanted) = args, (self._wanted, set())
        function, args, kwargs = _torch.wrapped_operator(cls, args) or (cls.apply, args, {})  # type: ignore[attr-defined]
        cls, is_operator = _torch.before_vmap(cls), isinstance(function, _torch.Operator)
        if cls.__name__ == "CompiledFunction":
            self._ledger.compiled[place.module or place.source or "the model"] = None
        tensors = tensors_in((args, kwargs))
        takes_gradient = {id(x) for x in tensors if x.requires_grad} | {
            id(x) for i, x in enumerate(flat) if i in wanted
        }
        # PyTorch's own are plumbing, such as checkpoints and hooks. What runs inside them is watched all the same.
        if (cls.__module__.startswith("torch.") and not is_operator) or not takes_gradient:
            return run()

        name = str(function) if is_operator else cls.__name__
        with _torch.without_modes():
            outcome = self._ledger.operator(name, tensors)
            outcome.count += not is_operator  # The watcher counts an operator.
            # Once for each module and line, since one module's values can be wrong where another's are right.
            key = (name, place, signature((args, tuple(kwargs.values()))))
            if (
                place.is_ignored
                or self._places.ignores(cls, name)
                or (is_operator and self._ignores_operator(function))
            ):
                self._ledger.unjudged(outcome, "it is ignored")
                self._done.add(key)
            elif outcome.status == "unjudged" and not outcome.note:
                self._ledger.unjudged(outcome, _NO_BACKWARD)
            load = None if key in self._done else self._set_aside((args, kwargs), takes_gradient)
        collectives = self._watcher.collectives
        result = run()
        call = None
        if load is not None:
            items = result if isinstance(result, tuple) else (result,)
            positions = [i if x is item else None for i, item in enumerate(items) for x in tensors_in(item)]
            distinct = list(dict.fromkeys(map(id, tensors)))
            inputs = [distinct.index(id(x)) for x in flat if isinstance(x, Tensor)]
            with self._judging():
                communicates = collectives != self._watcher.collectives
                marks = fingerprint(tensors_in(result))
                call = Call(function, load, autocast_state(), positions, communicates, inputs, marks)
                # No hook sees the backward of a call under `torch.func`, or of one that writes to a view.
                is_hidden = wanted or any(x is item and _torch.is_view(x) for x in tensors for item in items)
                if is_hidden and not communicates and self._judge(call, None, (), outcome, place):
                    self._done.add(key)
        self._watch_backward(node, function, call, key, outcome, place)
        return result

    def _through_transform(self, run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        outer = self._wanted
        self._wanted = outer | {i for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
        try:
            return run()
        finally:
            self._wanted = outer

    def _ignores_operator(self, op: _torch.Operator) -> bool:
        return self._places.ignores(op, op.name()) or self._places.ignores(op.overloadpacket, str(op.overloadpacket))

    def _set_aside(self, arguments: Any, takes_gradient: set[int]) -> Callable[[], Any]:
        leaves, structure = _torch.tree_flatten(arguments)
        # A callable among them may reach a parameter by itself too, as an ODE's does. A copy would part the two.
        stay = (nn.Parameter,) if any(map(callable, leaves)) else ()
        operands = {
            id(x): Operand.of("", x, "argument") for x in leaves if isinstance(x, Tensor) and not isinstance(x, stay)
        }
        waiting: dict[int, tuple[Path, torch.device]] = {}
        for key, operand in operands.items():
            if operand.value.numel() > _KEPT_IN_MEMORY:
                waiting[key] = (next(self._files), operand.value.device)
                torch.save(operand.value.to("cpu", copy=True), waiting[key][0])
            operands[key] = operand.but(value=torch.empty(0) if key in waiting else operand.value.clone())
        keys = [id(x) if id(x) in operands else None for x in leaves]
        constants = [None if id(x) in operands else x for x in leaves]

        def load() -> Any:
            values = {key: torch.load(path).to(device) for key, (path, device) in waiting.items()}
            tensors = {
                k: o.but(value=values.get(k, o.value)).fresh().requires_grad_(k in takes_gradient)
                for k, o in operands.items()
            }
            return _torch.tree_unflatten([c if k is None else tensors[k] for k, c in zip(keys, constants)], structure)

        return load

    def _watch_backward(
        self, node: Any, function: Any, call: Call | None, key: Any, outcome: OperatorOutcome, place: Place
    ) -> None:
        watcher = self._watcher
        seen: list[Any] = []  # the grad_outputs, and the watcher's counts before backward ran

        def before(grad_outputs: tuple[Tensor | None, ...]) -> None:
            if self._is_open and call is not None and key not in self._done:
                with _torch.without_modes():
                    seen[:] = [snapshot(grad_outputs), watcher.collectives, watcher.accumulations]

        def after(gradients: tuple[Tensor | None, ...], grad_outputs: tuple[Tensor | None, ...]) -> None:
            if not self._is_open:
                return
            with self._judging():
                copies = seen[0] if seen else None
                if not watcher.tracer.is_done:  # A kernel that is no operator can make a NaN unseen.
                    blame = partial(self._blame, call, function, copies, outcome, place)
                    watcher.tracer.observe_unexplained(grad_outputs, tensors_in(gradients), blame)
                if call is None or not seen:
                    return
                if call.communicates or seen[1] != watcher.collectives:
                    self._ledger.unjudged(outcome, "it talks to other processes")
                elif seen[2] != watcher.accumulations:
                    self._ledger.unjudged(outcome, "its backward writes to .grad itself")
                elif not self._judge(call, seen[0], gradients, outcome, place):
                    seen.clear()
                    return
                self._done.add(key)
                seen.clear()

        node.register_prehook(before)
        node.register_hook(after)

    @contextmanager
    def _judging(self) -> Iterator[None]:
        self._is_judging = True
        try:
            with _torch.without_modes(), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            self._is_judging = False

    @contextmanager
    def _case(self, call: Call, grad_outputs: Any) -> Iterator[Case]:
        args, kwargs = call.load()
        with surveyed(call.function, args, kwargs, autocast=call.autocast) as case:
            if grad_outputs is not None:
                grads = [None if position is None else grad_outputs[position] for position in call.outputs]
                cotangents = (None if g is None else Operand.of("grad_output", g, "grad_output") for g in grads)
                case = case.but(cotangents=tuple(cotangents))
            yield case

    def _judge(self, call: Call, grad_outputs: Any, gradients: Any, outcome: OperatorOutcome, place: Place) -> bool:
        """False where this call could show nothing, so that the next gets its turn. Missing grad_outputs are drawn."""
        if grad_outputs is not None and not any(g is not None and g.isfinite().all() and g.any() for g in grad_outputs):
            self._ledger.unjudged(outcome, "its grad_output is zero or not finite")
            return False
        try:
            with self._case(call, grad_outputs) as case:
                examination = examine(case, Settings(), ["gradient"])
                if not examination.faults and (spoilt := departure(call, examination.exam, gradients)):
                    self._ledger.failed(outcome, "state", spoilt, place, per_module=True)
                    return True
                for _, fault in examination.faults:
                    if fault.symptom == "raises":  # The real backward ran, so it needs something that a copy lacks.
                        raise Refused(fault.message)
                    check = {"nonfinite": "nonfinite", "imprecise": "precision"}.get(fault.symptom, "gradient")
                    self._ledger.failed(outcome, check, fault, place, per_module=True)
        except (Refused, Broken) as refusal:
            self._ledger.unjudged(outcome, f"it does not run on copies of its arguments ({refusal})")
            return True
        if examination.undecided:
            self._ledger.unjudged(outcome, examination.undecided)
            self._ledger.undecided.append(outcome.name)
        elif not examination.faults:
            outcome.note = "" if outcome.status == "unjudged" else outcome.note
            self._ledger.passed(outcome, in_backward=True)
        return True

    def _blame(
        self, call: Call | None, function: Any, grad_outputs: Any, outcome: OperatorOutcome, place: Place, is_nan: bool
    ) -> Callable[[], None]:
        def report() -> None:
            with self._judging(), ExitStack() as stack:
                if call is not None and grad_outputs is not None:
                    case = stack.enter_context(self._case(call, grad_outputs))
                else:  # Only the inputs of a first call are kept.
                    case = Case(flatten(function, (), {})[0], ())
                self._ledger.failed(outcome, "nonfinite", nonfinite_fault(case, is_nan, "finite gradient"), place, True)
                if not case.operands:
                    self._ledger.findings[
                        -1
                    ].repro = "# Its inputs were not kept. Start the audit at this step to get a script.\n"

        return report
