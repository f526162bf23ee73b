import os
from contextlib import nullcontext

import pytest
import torch

import gradwright


@pytest.fixture(params=["portable", "numba", "triton"])
def backend(request):
    device = request.config.getoption("--device")
    if request.param == "numba" and device != "cpu":
        pytest.skip("numba runs on the CPU")
    if request.param == "triton":
        pytest.importorskip("triton")
        if device == "cpu" and not os.environ.get("TRITON_INTERPRET"):
            pytest.skip("this machine has a GPU, so run `make test-gpu`")
    with nullcontext() if device == "cpu" else torch.device(device), gradwright.nn.backend(request.param):
        yield request.param
