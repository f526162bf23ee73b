"""The user's state that a run can change: modules, tensors in closures, and generators."""

from typing import Any

import torch
from torch import Tensor, nn

from gradwright.case.tensors import same_values


class OutsideState:
    """Every run starts from the state as it was found, and the user gets that state back."""

    def __init__(self) -> None:
        self.modules: dict[int, nn.Module] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._changing: list[tuple[Tensor, Tensor]] = []
        self._generators: dict[torch.Generator, Tensor] = {}
        self._lent: list[tuple[Tensor, Tensor]] = []
        self._grads: list[tuple[Tensor, Tensor | None]] = []

    def keep_module(self, module: nn.Module) -> None:
        for child in module.modules():
            if id(child) not in self.modules:
                self.modules[id(child)] = child
                attributes = vars(child)
                inner = [value for value in attributes.values() if type(value) in (dict, list, set)]
                self._containers += [(container, container.copy()) for container in (attributes, *inner)]

    def keep_tensor(self, tensor: Tensor) -> None:
        self._tensors.append((tensor, tensor.detach().clone()))
        if tensor.requires_grad and tensor.is_leaf:  # A backward inside backward would add to it.
            self._grads.append((tensor, tensor.grad))
            tensor.grad = None

    def keep_generator(self, generator: torch.Generator) -> None:
        self._generators.setdefault(generator, generator.get_state())

    def lend(self, tensor: Tensor) -> None:
        """The tensor's `data` will be swapped for ours."""
        self._tensors = [pair for pair in self._tensors if pair[0] is not tensor]
        self._lent.append((tensor, tensor.data))

    def note_changes(self) -> None:
        """Only tensors that a run has been seen to change are copied back before each run."""
        self._changing = [(tensor, saved) for tensor, saved in self._tensors if not same_values(tensor, saved)]

    def reset(self) -> None:
        for container, saved in self._containers:
            if isinstance(container, list):
                container[:] = saved
            elif container or saved:
                container.clear()
                container.update(saved)
        for tensor, saved in self._changing:
            if tensor.shape == saved.shape:
                tensor.data.copy_(saved)
            else:
                tensor.data = saved.clone()
        for generator, saved in self._generators.items():
            generator.set_state(saved)

    def restore(self) -> None:
        self.note_changes()
        self.reset()
        for tensor, data in self._lent:
            tensor.data = data
        for tensor, grad in reversed(self._grads):
            tensor.grad = grad
