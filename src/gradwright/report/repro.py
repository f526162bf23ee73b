"""A script that shows a fault with PyTorch and the user's code alone. It fails while the fault is there."""

import keyword
import re
import textwrap

import torch
from torch import nn

from gradwright import _torch
from gradwright.case.case import Case
from gradwright.case.layout import Sparse, Strided
from gradwright.case.operand import Operand
from gradwright.case.subject import Subject, module_of
from gradwright.case.tensors import from_reals, magnitude, wide_dtype
from gradwright.fault import Fault
from gradwright.report import recipes
from gradwright.report.files import store_data
from gradwright.report.model import Finding
from gradwright.report.source import Code, Source
from gradwright.report.text import printable


def write_repro(finding: Finding, fault: Fault, imports: tuple[str, ...]) -> tuple[str, str | None]:
    """The script, and the file of tensors that it loads, if it needs one."""
    fault.case.subject.state.reset()  # A module is saved as the user gave it.
    script = _Script(fault.case.subject)
    for module in imports:
        script.source.need(module)
    blocks = [script.forward("forward", fault.case), script.example("example", fault.case)]
    control, control_forward = fault.control, "forward"
    if control is not None and fault.recipe in recipes.WITH_CONTROL:
        if control.subject.function is not fault.case.subject.function and fault.recipe != "compiled":
            blocks.append(script.forward(control_forward := "reference", control))
        blocks.append(script.example("control", control))
    fields = _fields(finding, fault, script.source) | {"control_forward": control_forward}
    body = recipes.RECIPES[
        fault.recipe if fault.found is not None else recipes.without_values(fault.recipe, fault.symptom)
    ]
    blocks.append(body.format(**fields).strip())

    source = script.source
    code = "\n\n\n".join(blocks)
    helpers = [text.strip() for name, text in recipes.HELPERS.items() if f"{name}(" in code]
    data = store_data(source.saved) if source.saved else None
    about = f"{finding.title}: {finding.summary}" + (f" Variation: {finding.variation}." if finding.variation else "")
    head = [
        *textwrap.wrap(printable(about), 118, initial_indent="# ", subsequent_indent="# "),
        *["import sys"] * bool(source.paths),
        "import torch",
        *(f"sys.path.insert(0, {path!r})" for path in source.paths),
        *(f"import {module}" for module in source.imports),
        "",
        *source.missing,
        *[f"saved = torch.load({data!r}, weights_only=False)"] * bool(data),
        *script.constants,
    ]
    return "\n\n\n".join(["\n".join(head), *helpers, code]) + "\n", data


def _fields(finding: Finding, fault: Fault, source: Source) -> dict[str, object]:
    case = fault.case
    part = ""
    if fault.like is not None and fault.like.is_complex() and fault.element is not None:
        part = ".imag" if fault.element % 2 else ".real"
    # Plain PyTorch cannot widen a function's own casts or keep its random draws, so those stay in the user's dtype.
    wide = (fault.control or case).wide
    step = fault.step
    if wide == "throughout" and fault.operand is not None:
        step = magnitude(case.operands[fault.operand].value) * (1 / 16 if case.epsilon > 1e-4 else 3e-3)
    everything = [*case.operands, *(case.cotangents or ())]
    gap = abs((fault.found or 0) - (fault.expected or 0))
    direction = f"one_hot(inputs[{fault.operand}], {tuple(finding.index or ())}, {'1j' if part == '.imag' else 1})"
    if fault.direction is not None and fault.like is not None:
        direction = f"{source.tensor(from_reals(fault.direction, fault.like))}.to(inputs[{fault.operand}])"
    return {
        "operand": fault.operand,
        "pick": f"[0][{fault.output}]" if fault.output is not None else f"[1][{fault.operand}]",
        "element": f"[{tuple(finding.index or ())}]{part}.item()",
        "flat_element": f"[{(fault.element or 0) // (2 if part else 1)}]{part}.item()",
        "direction": direction,
        "step": f"{step:.3g}",
        "widen": "widened" if wide == "inputs" else "list",
        "other_seed": case.seed ^ 1,
        "factor": fault.factor,
        "victim": next((i for i, operand in enumerate(everything) if operand is fault.victim), None),
        "batch_dims": fault.batch_dims,
        "group": [fault.operand] + [i for i, operand in enumerate(case.operands) if operand.same_as == fault.operand],
        "allowed": f"{gap / 2:.3g}" if gap < float("inf") else "1e30",
    }


class _Script:
    def __init__(self, subject: Subject) -> None:
        self.source = Source()
        self.constants: list[str] = []
        self._names: dict[int, str] = {}  # of the constants, by the identity of their value
        self._function = subject.function

    def forward(self, name: str, case: Case) -> str:
        subject = case.subject
        function = self._function if name == "forward" else subject.function
        lines = [f"torch.manual_seed({case.seed})"]
        if subject.traits.draws_on_host:
            self.source.imports.update(dict.fromkeys(("random", "numpy")))
            lines += [f"random.seed({case.seed})", f"numpy.random.seed({case.seed})"]
        callee = self._constant("fn" if name == "forward" else "reference_fn", function)
        owners = {
            callee + ".__self__" * (module is not function): module
            for module in [module_of(function)]
            if module is not None
        }
        leaves = []
        for leaf in subject.leaves:
            if isinstance(leaf, nn.Module):
                owners[self._constant("module", leaf)] = leaf
            leaves.append(Code(self._names[id(leaf)]) if isinstance(leaf, nn.Module) else leaf)
        slots = {(id(table), key): index for table, key, index in subject.members}
        for expression, module in owners.items():
            members = {
                f"{path}.{key}".lstrip("."): slots[id(table), key]
                for path, child in module.named_modules()
                for table in _torch.tensor_tables(child)
                for key in table
                if (id(table), key) in slots
            }
            lines += [f"install({expression}, {members!r}, inputs)"] * bool(members)
        for index in subject.pinned:
            what = case.operands[index].name
            self.source.missing.append(
                f"reached_{index} = ...  # Fill in {what!r}, which the function reaches by itself."
            )
            lines += [f"reached_{index}.data = inputs[{index}].data", f"inputs[{index}] = reached_{index}"]
        copies = ["inputs[{}].clone()" if o.written and o.requires_grad else "inputs[{}]" for o in case.operands]
        args, kwargs = subject.but(leaves=leaves).arguments([Code(text.format(i)) for i, text in enumerate(copies)])
        call = [*map(self.source.value, args)]
        for key, value in kwargs.items():
            is_name = key.isidentifier() and not keyword.iskeyword(key)
            call.append(f"{key}={self.source.value(value)}" if is_name else f"**{self.source.value({key: value})}")
        lines += [f"with torch.autocast({kind!r}, {dtype}):" for kind, dtype in subject.autocast[:1]]
        lines.append("    " * bool(subject.autocast) + f"outputs = tensors_in({callee}({', '.join(call)}))")
        for count, used in case.levels:
            lines += [
                f"used = [outputs[i] for i in {list(used)}]",
                f"gradients = backward(used, inputs[:{count}], inputs[{count}:], create_graph=True)",
                "outputs = [gradient for gradient in gradients if gradient is not None]",
            ]
        return f"def {name}(inputs):\n" + textwrap.indent("\n".join([*lines, "return outputs"]), "    ")

    def example(self, name: str, case: Case) -> str:
        inputs = [self._operand(operand, bool(case.wide)) for operand in case.operands]
        cotangents = [self._operand(c, bool(case.wide)) if c else "None" for c in case.cotangents or ()]
        lines = ["inputs = [", *(f"    {text}," for text in inputs), "]"]
        lines += [f"inputs[{i}] = inputs[{o.same_as}]" for i, o in enumerate(case.operands) if o.same_as is not None]
        lines.append(f"return inputs, [{', '.join(cotangents)}]")
        return f"def {name}():\n" + textwrap.indent("\n".join(lines), "    ")

    def _operand(self, operand: Operand, wide: bool) -> str:
        value, layout = operand.value, operand.layout
        dtype = wide_dtype(value.dtype) if wide else value.dtype
        targets = [repr(str(value.device))] * (not value.is_cpu) + [str(dtype)] * (dtype != value.dtype)
        text = self._constant(operand.name + "_values", value)
        text += f".to({', '.join(targets)})" if targets else ".clone()"
        if isinstance(layout, Strided):
            text = f"laid_out({text}, {layout.strides}, offset={layout.offset}, view={layout.view})"
        elif isinstance(layout, Sparse):
            indices = self.source.tensor(layout.indices)
            text = f"torch.sparse_coo_tensor({indices}, {text}, {tuple(layout.shape)}).coalesce()"
            if layout.layout != torch.sparse_coo:
                text += f".to_sparse(layout={layout.layout}, blocksize={layout.blocksize})"
        return text + ".requires_grad_()" * operand.requires_grad

    def _constant(self, hint: str, value: object) -> str:
        if id(value) not in self._names:
            name = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
            name = name if name.isidentifier() else f"x_{name}"
            name += f"_{len(self._names)}" * (name in self._names.values())
            self._names[id(value)] = name
            line = f"{name} = {self.source.value(value)}"
            is_numbers = line.startswith(f"{name} = torch.tensor([")
            self.constants.append(
                textwrap.fill(line, 118, subsequent_indent="    ", break_on_hyphens=False) if is_numbers else line
            )
        return self._names[id(value)]
