"""A wrong backward is caught, and its fix passes."""

import sys

import torch
from softplus import Fixed, Wrong

import gradwright

torch.manual_seed(0)
x = torch.randn(4, 5, requires_grad=True)

wrong = gradwright.check(Wrong.apply, (x,), raise_exception=False)
print(f"A loss whose backward forgets grad_output:\n\n{wrong}\n")
fixed = gradwright.check(Fixed.apply, (x,), raise_exception=False)
print(f"After the fix:\n\n{fixed}")
sys.exit((wrong.verdict, fixed.verdict) != ("fail", "pass"))
