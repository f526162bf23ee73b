"""Targets and examples as they are written on the command line."""

import ast
import importlib
import importlib.util
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gradwright.errors import UsageError, describe, misspelt
from gradwright.sweep.plan import DTYPES

MAX_ELEMENTS = 2**28
_TENSOR = re.compile(r"(?P<shape>\d+(?:x\d+)+|\d+x|\d+(?=:)|scalar)(?P<options>(?::[^:]*)*)")
_RANGE = re.compile(r"(-?\d+(?:\.\d+)?(?:e-?\d+)?)\.\.(-?\d+(?:\.\d+)?(?:e-?\d+)?)")


def load_target(target: str) -> Callable[..., Any]:
    """`package.module:name` or `file.py:name`. A module class is built, with any constants in brackets after it."""
    match = re.fullmatch(r"(.+?):([\w.]+)(\(.*\))?", target)
    if match is None:
        raise UsageError(f"{target!r} names no function. Write package.module:name or file.py:name.")
    place, path, call = match.groups()
    value: Any = _load_module(place)
    for name in path.split("."):
        if not hasattr(value, name):
            raise UsageError(misspelt(f"attribute of {place}", name, [n for n in dir(value) if not n.startswith("_")]))
        value = getattr(value, name)
    if isinstance(value, type) and issubclass(value, torch.autograd.Function):
        return value.apply
    if call or (isinstance(value, type) and issubclass(value, torch.nn.Module)):
        try:
            node: Any = ast.parse("f" + (call or "()"), mode="eval").body
            value = value(
                *map(ast.literal_eval, node.args), **{k.arg: ast.literal_eval(k.value) for k in node.keywords}
            )
        except Exception as error:
            raise UsageError(
                f"{path}{call or '()'} cannot be built ({describe(error)}). "
                "Give its arguments as constants, as in 'torch.nn:Linear(4, 3)'."
            ) from None
    return value


def _load_module(place: str) -> ModuleType:
    path = Path(place)
    if place.endswith(".py") and not path.is_file():
        raise UsageError(f"There is no file {place}. Give its path from the current folder.")
    try:
        if not place.endswith(".py"):
            return importlib.import_module(place)
        path = path.resolve()
        name = path.stem
        if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
            name += " (file)"  # It must not displace the library that it shares a name with.
        if name not in sys.modules:
            sys.path.insert(0, str(path.parent))
            spec: Any = importlib.util.spec_from_file_location(name, path)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"{place} cannot be imported ({describe(error)}). Check its name, and that it imports in Python."
        ) from None


def build_example(arguments: Sequence[str], builder: str | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if builder is not None:
        if arguments:
            raise UsageError("--example and ARGs both give the example. Use one of them.")
        return _built(builder)
    args, kwargs = [], {}
    for argument in arguments:
        if match := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", argument):
            kwargs[match[1]] = _value(match[2])
        else:
            args.append(_value(argument))
    return tuple(args), kwargs


def _built(builder: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    build = load_target(builder)
    try:
        example = build()
    except Exception as error:
        raise UsageError(f"{builder} raised {describe(error)}. It must return the arguments, and take none.") from None
    if isinstance(example, Mapping):
        return (), dict(example)
    if not isinstance(example, tuple | list):
        return (example,), {}
    if len(example) == 2 and isinstance(example[0], tuple | list) and isinstance(example[1], Mapping):
        return tuple(example[0]), dict(example[1])
    return tuple(example), {}


def _value(text: str) -> Any:
    if match := _TENSOR.fullmatch(text):
        shape = [] if match["shape"] == "scalar" else [int(size) for size in match["shape"].split("x") if size]
        return _tensor(text, shape, match["options"].split(":")[1:])
    if isinstance(dtype := getattr(torch, text.removeprefix("torch."), None), torch.dtype) and text.startswith(
        "torch."
    ):
        return dtype
    try:
        return float(text) if text in ("inf", "-inf") else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if re.match(r"\d+x", text):
            raise UsageError(f"{text!r} is no shape. Write sizes with x between them, as in 2x3x4.") from None
        return text


def _tensor(text: str, shape: list[int], options: list[str]) -> torch.Tensor:
    if math.prod(shape) > MAX_ELEMENTS:
        raise UsageError(f"{text} has more than {MAX_ELEMENTS:,} elements. Give a smaller shape.")
    dtype, bounds, takes_gradient = torch.float32, None, True
    for option in options:
        if match := _RANGE.fullmatch(option):
            bounds = float(match[1]), float(match[2])
            if bounds[0] > bounds[1]:
                raise UsageError(f"The range in {text} runs backwards. Write the lower end first.")
        elif option == "nograd":
            takes_gradient = False
        elif option in DTYPES:
            dtype = getattr(torch, option)
        else:
            raise UsageError(misspelt("tensor option", option, [*DTYPES, "nograd", "LOW..HIGH"]))
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if not (dtype.is_floating_point or dtype.is_complex):
        limits = torch.iinfo(dtype)
        if bounds is None or not limits.min <= int(bounds[0]) < int(bounds[1]) <= limits.max + 1:
            raise UsageError(f"{text} needs a range of integers that its dtype holds. Write one as in 8:int64:0..5.")
        return torch.randint(int(bounds[0]), int(bounds[1]), shape, dtype=dtype)
    values = (
        torch.randn(shape, dtype=dtype)
        if bounds is None
        else torch.rand(shape, dtype=dtype) * (bounds[1] - bounds[0]) + bounds[0]
    )
    return values.requires_grad_(takes_gradient)
