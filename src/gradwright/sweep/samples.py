"""Examples from `op_db` and `module_db`. Importing those takes seconds and freezes flags, so only workers do."""

import fnmatch
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.case.subject import materialised
from gradwright.case.tensors import tensors_in
from gradwright.case.undefined import ALLOCATORS
from gradwright.checks import CHECKS
from gradwright.errors import UsageError, misspelt
from gradwright.report.source import Source
from gradwright.request import usable_device
from gradwright.sweep.plan import DTYPES, Catalogue, Plan, Task


@dataclass(frozen=True)
class Sample:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def features(self) -> set[tuple[Any, ...]]:
        """What may send it down a code path of its own: the rank of each tensor, and the value of each option."""
        options = vars(self.function).items() if isinstance(self.function, torch.nn.Module) else ()
        found: set[tuple[Any, ...]] = set()
        for place, value in (*enumerate(self.args), *self.kwargs.items(), *options):
            if tensors := tensors_in(value):
                found.add((place, tensors[0].ndim, min(tensors[0].numel(), 2), tensors[0].is_floating_point()))
            elif isinstance(value, int | float | str | tuple | None):
                found.add((place, repr(value)))
        return found


@cache
def entries() -> dict[str, Any]:
    operators, modules = _torch.operator_databases()
    return {op.full_name: op for op in operators} | {module.name: module for module in modules}


def catalogue(plan: Plan) -> Catalogue:
    is_cpu = usable_device(plan.device).type == "cpu"
    dtypes = plan.dtypes or (("float32",) if is_cpu else ("float32", "int64"))
    for name in dtypes:
        if name not in DTYPES:
            raise UsageError(misspelt("dtype", name, DTYPES))
    chosen: dict[str, Any] = {}
    for pattern in plan.ops:
        found = {key: e for key, e in entries().items() if any(fnmatch.fnmatchcase(n, pattern) for n in (key, e.name))}
        if not found:
            raise UsageError(misspelt("operator", pattern, entries()))
        chosen |= found
    tasks = [Task(key, name) for key, entry in chosen.items() for name in dtypes if _takes(entry, getattr(torch, name))]
    if not tasks:
        raise UsageError(f"None of those operators has samples in {', '.join(dtypes)}. Choose other --dtypes.")
    tops = {name.partition(".")[0] for name in plan.imports}
    files = [
        getattr(module, "__file__", None)
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] in tops
    ]
    sources = sorted((file, os.path.getmtime(file)) for file in files if file and os.path.exists(file))
    return Catalogue(tasks, list(entries()), list(CHECKS), str(torch.__version__), sources)


def _takes(entry: Any, dtype: torch.dtype) -> bool:
    if hasattr(entry, "module_cls"):
        return dtype.is_floating_point
    return dtype in entry.supported_dtypes("cpu")


def samples(task: Task, seed: int) -> list[Sample]:
    """On the CPU, so that a device's faults cannot spoil them."""
    entry, dtype = entries()[task.op], getattr(torch, task.dtype)
    torch.manual_seed(seed)
    return list(_module_samples(entry, dtype) if hasattr(entry, "module_cls") else _operator_samples(entry, dtype))


def _module_samples(entry: Any, dtype: torch.dtype) -> Iterator[Sample]:
    for training in (True, False) if entry.train_and_eval_differ else (True,):
        for inputs in entry.module_inputs_func(entry, "cpu", dtype, requires_grad=True, training=training):
            if inputs.forward_input is not None:
                module = entry.module_cls(*inputs.constructor_input.args, **inputs.constructor_input.kwargs)
                args, kwargs = tuple(inputs.forward_input.args), inputs.forward_input.kwargs
                yield Sample(materialised(module.to(dtype).train(training), args, kwargs), args, kwargs)


def _operator_samples(op: Any, dtype: torch.dtype) -> Iterator[Sample]:
    if op.name in ALLOCATORS:
        return
    is_inexact = dtype.is_floating_point or dtype.is_complex
    takes_gradient = is_inexact and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for index, sample in enumerate(op.sample_inputs("cpu", dtype, requires_grad=takes_gradient)):
        args, kwargs = (sample.input, *sample.args), dict(sample.kwargs)
        if kwargs.get("unsafe"):  # Variations rely on forward to refuse what would corrupt memory.
            kwargs["unsafe"] = False
        is_factory = "device" in kwargs
        if is_factory:  # An empty tensor goes along, and says which device is meant.
            kwargs["device"] = torch.empty(0)
        is_wrapped = op.gradcheck_wrapper is not type(op).gradcheck_wrapper or not _is_identity(
            sample.output_process_fn_grad
        )
        if is_factory or is_wrapped or Source().named(op.op) is None:
            yield Sample(_Wrapped(op, sample.output_process_fn_grad, dtype, takes_gradient, index), args, kwargs)
        else:
            yield Sample(op.op, args, kwargs)


def _is_identity(function: Callable[..., Any]) -> bool:
    def identity(x: Any) -> Any:
        return x

    return getattr(getattr(function, "__code__", None), "co_code", None) == identity.__code__.co_code


class _Wrapped:
    """An operator as PyTorch's own gradient tests call it: kept inside its domain, and rid of arbitrary signs."""

    def __init__(
        self, op: Any, process: Callable[..., Any], dtype: torch.dtype, takes_gradient: bool, index: int
    ) -> None:
        self._op, self._process = op, process

        def repro_source(source: Source) -> str:
            source.need(_torch.OPERATOR_DATABASE)
            entry = f"next(op for op in {_torch.OPERATOR_DATABASE}.op_db if op.full_name == {op.full_name!r})"
            sample = f'list(op.sample_inputs("cpu", {dtype}, requires_grad={takes_gradient}))[{index}]'
            options = '{n: getattr(v, "device", v) if n == "device" else v for n, v in k.items()}'
            call = f"op.gradcheck_wrapper(op.op, *a, **{options})"
            return f"(lambda op: lambda *a, process={sample}.output_process_fn_grad, **k: process({call}))({entry})"

        self.repro_source = repro_source

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(anchor := kwargs.get("device"), Tensor):
            kwargs["device"] = anchor.device
        return self._process(self._op.gradcheck_wrapper(self._op.op, *args, **kwargs))


def most_diverse(samples: list[Sample], count: int) -> set[int]:
    """The positions of a few samples that together have the most features. Among equals, the richer shape wins."""
    features = [sample.features() for sample in samples]
    richness = [sum(len(set(x.shape) - {0, 1}) for x in tensors_in(sample.args)) for sample in samples]
    covered: set[tuple[Any, ...]] = set()
    chosen: set[int] = set()

    def gain(index: int) -> tuple[int, int]:
        """A rank counts for more than an option, since layouts and sizes depend on it."""
        return sum(3 if len(feature) > 2 else 1 for feature in features[index] - covered), richness[index]

    while len(chosen) < min(count, len(samples)):
        best = max((index for index in range(len(samples)) if index not in chosen), key=gain)
        chosen.add(best)
        covered |= features[best]
    return chosen
