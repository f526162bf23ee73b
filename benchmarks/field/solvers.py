"""Differential equations, linear algebra and Gaussian processes."""

import gpytorch
import linear_operator
import torch
import torchdiffeq
import torchsde
import torchsparsegradutils
import xitorch
import xitorch.integrate
import xitorch.linalg
import xitorch.optimize
from common import LEAVES_GRAPH, case, leaf, randn, spd, uniform
from gpytorch.functions import MaternCovariance, RBFCovariance
from torch import nn


class Field(nn.Module):
    noise_type, sde_type = "diagonal", "stratonovich"

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, t, y):
        return self.linear(y).tanh()

    def f(self, t, y):
        return self(t, y)

    def g(self, t, y):
        return 0.3 * y.cos()


class ODE(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.field, self.options = Field(), options

    def forward(self, y):
        return torchdiffeq.odeint_adjoint(self.field, y, y.new_tensor([0, 1]), **self.options)[-1]


class SDE(ODE):
    def forward(self, y):
        noise = torchsde.BrownianInterval(0.0, 1.0, y.shape, dtype=y.dtype, entropy=0)
        return torchsde.sdeint_adjoint(self.field, y, y.new_tensor([0, 1]), bm=noise, dt=0.25, **self.options)[-1]


def operator(a):
    return xitorch.LinearOperator.m((a + a.mT) / 2, is_hermitian=True)


def cg(a, b):
    return xitorch.linalg.solve(operator(a), b, method="cg")


def root(w, b):
    return xitorch.optimize.rootfinder(lambda y, w, b: y - (0.2 * y @ w + b).tanh(), torch.zeros_like(b), (w, b))


def ivp(y, w):
    return xitorch.integrate.solve_ivp(lambda t, y, w: (y @ w).tanh(), y.new_tensor([0, 1]), y, (w,))[-1]


def quad(w):
    return xitorch.integrate.quad(lambda x, w: (w * x).cos(), 0.0, 1.0, (w,), n=10)


def dense(method):
    return lambda a, *args: getattr(linear_operator.to_linear_operator(a), method)(*args)


def covariance(function, *options):
    a, b = torch.randn(4, 2), torch.randn(3, 2)
    return function.apply, a, b, uniform(0.5, 1.5, 1, 1), *options


def sparse_mm(a, b):
    return torchsparsegradutils.sparse_mm(a.tril().to_sparse(), b)


case("torchdiffeq/adjoint_dopri5", lambda: (ODE(), randn(2, 3)), second_order=LEAVES_GRAPH)
case(
    "torchdiffeq/adjoint_euler",
    lambda: (ODE(method="euler", options={"step_size": 0.1}), randn(2, 3)),
    gradient="tolerance: the continuous adjoint is 9% off at a step of 0.1, and 1% at 0.01",
)
case(
    "torchsde/adjoint_reversible_heun",
    lambda: (SDE(method="reversible_heun"), randn(2, 3)),
    empty="bug: backward raises on an empty batch",
)
case("xitorch/solve_cg", lambda: (cg, spd(6), randn(6, 2)))
case("xitorch/symeig", lambda: (lambda a: xitorch.linalg.symeig(operator(a), 2)[0], spd(4)))
case(
    "xitorch/rootfinder",
    lambda: (root, randn(3, 3), randn(1, 3)),
    gradient="tolerance: 5e-4 off by default, and exact with tight solver options",
    empty="bug: backward raises on an empty batch",
)
case(
    "xitorch/solve_ivp",
    lambda: (ivp, randn(3), randn(3, 3)),
    gradient="tolerance: 1e-3 off by default, and exact with tight solver options",
    sizes="bug: forward broadcasts a derivative of one element, and backward raises",
)
case("xitorch/quad", lambda: (quad, randn(3)), shape="bug: backward raises when the limits are Python numbers")
# These take a symmetric matrix, and their gradients are right along every symmetric direction.
case("linear-operator/solve", lambda: (dense("solve"), spd(4), randn(4, 2)))
case("linear-operator/inv_quad", lambda: (dense("inv_quad"), spd(4), randn(4, 2)), second_order=LEAVES_GRAPH)
case(
    "linear-operator/matmul",
    lambda: (lambda c, b: linear_operator.operators.ToeplitzLinearOperator(c) @ b, randn(4), randn(4, 2)),
)
case("linear-operator/pivoted_cholesky", lambda: (dense("pivoted_cholesky"), spd(4), 2), second_order=LEAVES_GRAPH)
case(
    "gpytorch/rbf",
    lambda: covariance(RBFCovariance, lambda a, b: torch.cdist(a, b).square()),
    second_order=LEAVES_GRAPH,
)
case("gpytorch/matern", lambda: covariance(MaternCovariance, 2.5, torch.cdist), second_order=LEAVES_GRAPH)
case(
    "gpytorch/log_normal_cdf",
    lambda: (gpytorch.functions.log_normal_cdf, leaf(2 * torch.randn(12))),
    gradient="tolerance: forward and backward are approximations, up to 0.2% off just below -1",
)
case(
    "torchsparsegradutils/sparse_mm",
    lambda: (sparse_mm, randn(4, 4), randn(4, 2)),
    values="deliberate: a zero that to_sparse does not store gets no gradient",
    second_order=LEAVES_GRAPH,
)
