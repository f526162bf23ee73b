import sys

import pytest
import torch

needs_sim = pytest.mark.skipif(
    sys.platform != "linux" or not torch.__version__.startswith("2.13."),
    reason="elsewhere, an exception in backward on the sim device aborts the process",
)
