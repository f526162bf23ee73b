import pytest

import gradwright


@pytest.fixture(params=["portable", "numba"])
def backend(request):
    with gradwright.nn.backend(request.param):
        yield request.param
