"""Which module and which line an operator belongs to, in forward and in backward.

It reads the Python stack, because hooks on modules would change how they are compiled, copied and pickled.
"""

import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from gradwright import _torch
from gradwright.errors import UsageError, misspelt

_LIBRARIES = tuple(os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "gradwright"))
_REMEMBERED = 500_000  # graph nodes


class Place(NamedTuple):
    module: str | None = None
    source: str | None = None
    is_ignored: bool = False


class Places:
    def __init__(self, model: nn.Module | None, ignore: Iterable[Any]) -> None:
        self._is_open = model is None  # whether to name the modules of any model that runs
        self._ignore = [
            getattr(item, "__self__", item) if getattr(item, "__name__", "") == "apply" else item for item in ignore
        ]
        self._ignored_code = {item.__code__ for item in self._ignore if hasattr(item, "__code__")}
        self.unmatched = {item for item in self._ignore if isinstance(item, str)}
        self._known: dict[int, tuple[str, bool, nn.Module]] = {}
        self._by_node: dict[int, Place] = {}
        self._latest = -1
        for item in self._ignore:
            if not isinstance(item, str) and not callable(item):
                raise UsageError(f"{item!r} cannot be ignored. Pass modules, their names or classes, or functions.")
        if model is not None:
            self._learn(model)
            names = [name for name, _ in model.named_modules()]
            for item in self._ignore:
                if isinstance(item, str) and item not in names and "." in item and "::" not in item:
                    raise UsageError(misspelt("module", item, names))

    def ignores(self, function: Any, name: str) -> bool:
        self.unmatched.discard(name)
        return any(item is function or item == name for item in self._ignore)

    def note(self) -> None:
        """Call this for each operator. If autograd has just made a node for it, its backward will know the place."""
        number = _torch.next_node_number() - 1
        if number != self._latest:
            self._latest = number
            self.remember(number, self.here())

    def remember(self, number: int, place: Place) -> None:
        self._by_node.setdefault(number, place)
        if len(self._by_node) > _REMEMBERED:
            self._by_node = dict(list(self._by_node.items())[_REMEMBERED // 2 :])

    def here(self) -> Place:
        frame: FrameType | None = sys._getframe(1)
        source, is_ignored, stranger, known = None, False, None, None
        while frame is not None and (code := frame.f_code) is not _torch.ENGINE_CALL:
            if known is None and (
                code is _torch.MODULE_CALL
                or (code.co_name == "forward" and frame.f_back and frame.f_back.f_code is not _torch.MODULE_CALL)
            ):
                owner = frame.f_locals.get("self")
                known = self._known.get(id(owner))
                stranger = owner if known is None and isinstance(owner, nn.Module) else stranger
            if source is None and not code.co_filename.startswith(_LIBRARIES):
                source = f"{code.co_filename}:{frame.f_lineno}"
            is_ignored = is_ignored or code in self._ignored_code
            if known and source and not self._ignored_code:
                break
            frame = frame.f_back
        if known is None and stranger is not None and self._is_open:
            self._learn(stranger)  # the outermost module on the stack
            return self.here()
        # A module on the stack in backward is a checkpoint at work, and says more than the node does.
        if known is None and (node := _torch.current_node()) is not None:
            number = _torch.node_number(node)
            return self._by_node.get(number) or self._by_node.get(number - 1) or Place()
        return Place(known and known[0], source, is_ignored or bool(known and known[1]))

    def _learn(self, model: nn.Module) -> None:
        ignored: set[int] = set()
        for name, module in model.named_modules():
            if self.ignores(module, name) | self.ignores(type(module), type(module).__name__):
                ignored.update(map(id, module.modules()))
            self._known[id(module)] = (name, id(module) in ignored, module)
