"""Python source for the values that a repro script needs. What has no short source goes into a data file."""

import io
import math
import pickle
import sys
import sysconfig
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.case.subject import name_of

_LITERAL_ELEMENTS = 300
_NAMESPACES = ("torch.nn.functional", "torch", "torch.linalg", "torch.special", "torch.fft", "torch.Tensor")


class Code(str):
    """Text that is already source."""


class Source:
    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.paths: dict[str, None] = {}
        self.saved: list[Any] = []
        self.missing: list[str] = []  # lines that the user must fill in
        self._written = 0

    def value(self, value: Any) -> str:
        if isinstance(value, Code):
            return value
        if type(value) is float and not math.isfinite(value):
            return f'float("{value}")'
        if type(value) is complex:
            return f"complex({self.value(value.real)}, {self.value(value.imag)})"
        if value is None or value is ... or type(value) in (bool, int, float, str, bytes):
            return repr(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if isinstance(value, slice):
            return f"slice{self.value((value.start, value.stop, value.step))}"
        if type(value) is list:
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, tuple):
            items = f"({', '.join(map(self.value, value))}{',' * (len(value) == 1)})"
            return self.value(type(value)) + items if hasattr(value, "_fields") else items
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
        if isinstance(value, Tensor):
            return self.tensor(value)
        return self.named(value) or self._pickled(value)

    def tensor(self, tensor: Tensor) -> str:
        """The values, on the CPU."""
        self.need(type(tensor).__module__)
        values = tensor.detach().cpu().resolve_conj().resolve_neg()
        if not values.numel():
            return f"torch.empty({tuple(values.shape)}, dtype={values.dtype})"
        first = values.reshape(-1)[0]
        if values.numel() > 4 and bool((values == first).all()):
            return f"torch.full({tuple(values.shape)}, {self.value(first.item())}, dtype={values.dtype})"
        if self._written + values.numel() > _LITERAL_ELEMENTS:
            self.saved.append(values.clone(memory_format=torch.contiguous_format))
            return f"saved[{len(self.saved) - 1}]"
        self._written += values.numel()
        numbers = values.reshape(-1).tolist()
        if values.is_floating_point() and values.dtype != torch.float64:  # the shortest digits that give each back
            numbers = [float(str(number)) for number in values.float().reshape(-1).numpy()]
        return f"torch.tensor({self.value(numbers)}, dtype={values.dtype}).reshape({tuple(values.shape)})"

    def named(self, value: Any) -> str | None:
        """An expression that imports the value, if one does."""
        if isinstance(value, _torch.Operator):
            return f"torch.ops.{value}"
        if (spelt := getattr(value, "__dict__", {}).get("repro_source")) is not None:
            return spelt(self)
        name, owner = getattr(value, "__name__", ""), getattr(value, "__self__", None)
        if isinstance(owner, type) and (prefix := self.named(owner)):
            return f"{prefix}.{name}"
        if not isinstance(name, str) or not name.isidentifier():
            return None
        module = getattr(value, "__module__", None) or ""
        for namespace, path in (*((n, name) for n in _NAMESPACES), (module, getattr(value, "__qualname__", name))):
            root = torch.Tensor if namespace == "torch.Tensor" else sys.modules.get(namespace)
            is_importable = namespace != "__main__" and all(map(str.isidentifier, f"{namespace}.{path}".split(".")))
            if is_importable and reduce(lambda o, part: getattr(o, part, None), path.split("."), root) is value:
                self.need("torch" if namespace in _NAMESPACES else namespace)
                return f"{namespace}.{path}"
        return None

    def need(self, module: str) -> None:
        if module == "torch" or not all(map(str.isidentifier, module.split("."))):
            return
        self.imports[module] = None
        top = sys.modules.get(module.partition(".")[0])
        if file := getattr(top, "__file__", None):
            folder = Path(file).absolute().parents[1 if Path(file).name == "__init__.py" else 0]
            if not any(folder.is_relative_to(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")):
                self.paths[str(folder)] = None

    def _pickled(self, value: Any) -> str:
        pickler = _ByReference(io.BytesIO())
        try:
            pickler.dump(value)
        except Exception:  # Pickling runs the user's code, which may raise anything.
            what = name_of(value)
            self.missing.append(f"yours_{len(self.missing)} = ...  # Fill in {what!r}, which cannot be imported.")
            return f"yours_{len(self.missing) - 1}"
        for module in pickler.modules:
            self.need(module)
        self.saved.append(value)
        return f"saved[{len(self.saved) - 1}]"


class _ByReference(pickle.Pickler):
    """A dry run, which finds the modules that loading will import."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: dict[str, None] = {}

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, Tensor):
            return "tensor"
        if callable(obj) and hasattr(obj, "__qualname__") and (module := getattr(obj, "__module__", None)):
            if module == "__main__":
                raise pickle.PicklingError("another script cannot import __main__")
            if module.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
                self.modules[module] = None
        return None
