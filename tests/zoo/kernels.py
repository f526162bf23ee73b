"""Cases in the manner of real fused kernels, written after the engine, in the form of `faults` and `traps`."""

import math
import random
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from zoo import faults
from zoo.faults import function, leaf, pullback, rule

FAULTS = {}
fault = partial(faults.fault, registry=FAULTS)


def float32_only(kernel):
    """A NumPy kernel behind a dtype check, as a C extension would be."""

    def call(*tensors):
        if any(t.is_floating_point() and t.dtype != torch.float32 for t in tensors):
            raise TypeError("float32 only")
        result = kernel(*(t.detach().numpy() for t in tensors))
        return tuple(map(torch.tensor, result)) if isinstance(result, tuple) else torch.tensor(result)

    return call


def attention(backward_scale=None, causal_offset=0, dtype=torch.float32):
    def scores(q, k, scale, offset):
        hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1 + offset)
        return (q @ k.mT * scale).masked_fill(hidden, -math.inf)

    def forward(ctx, q, k, v):
        s = scores(q, k, q.shape[-1] ** -0.5, 0)
        out = s.softmax(-1) @ v
        ctx.save_for_backward(q, k, v, out, s.logsumexp(-1, keepdim=True))
        return out

    def backward(ctx, g):
        q, k, v, out, lse = ctx.saved_tensors
        scale = q.shape[-1] ** -0.5
        p = (scores(q, k, scale, causal_offset) - lse).exp()
        ds = p * (g @ v.mT - (g * out).sum(-1, keepdim=True)) * (backward_scale or scale)
        return ds @ k, ds.mT @ q, p.mT @ g

    return function(forward, backward), tuple(torch.randn(2, 3, 12, 16, dtype=dtype).requires_grad_() for _ in range(3))


@fault("sizes")
def attention_hard_codes_its_scale(bug):
    return attention(backward_scale=0.25 if bug else None)


@fault("gradient")
def attention_mask_is_one_off_in_bfloat16(bug):
    return attention(causal_offset=-1 if bug else 0, dtype=torch.bfloat16)


@fault("gradient")
def rotary_embedding_rotates_forward_again(bug):
    def rotate(x, cos, sin):
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    angles = torch.arange(10.0)[:, None] * 0.3 ** torch.arange(4.0)
    fn = rule(rotate, lambda g, x, cos, sin: (rotate(g, cos, sin if bug else -sin), None, None))
    return fn, (leaf(2, 3, 10, 8), angles.cos(), angles.sin())


@fault("sizes")
def scan_drops_its_carry_between_chunks(bug):
    def states(a, x):
        h, out = torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            out.append(h := a[:, t] * h + x[:, t])
        return torch.stack(out, 1)

    def vjp(g, a, x):
        dx, carry = torch.empty_like(x), 0
        for t in reversed(range(x.shape[1])):
            dx[:, t] = g[:, t] + (0 if bug and t % 32 == 31 else carry)
            carry = dx[:, t] * a[:, t]
        return dx * F.pad(states(a, x), (0, 0, 1, -1)), dx

    return rule(states, vjp), (torch.rand(2, 16, 4).requires_grad_(), leaf(2, 16, 4))


@fault("gradient")
def numpy_loss_is_five_percent_off(bug):
    primal = float32_only(lambda x, y: np.log(np.cosh(x - y)).sum() / np.float32(x.size))
    slope = float32_only(lambda x, y: np.tanh(x - y) / np.float32(x.size) * np.float32(1.05 if bug else 1))
    return rule(primal, lambda g, x, y: (g * slope(x, y), None)), (leaf(200, 300), torch.randn(200, 300))


@fault("opaque")
def numpy_norm_has_one_wrong_weight_column(bug):
    def primal(x, w):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-5)) * w

    def vjp(g, x, w):
        rstd = (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        dw = (g * x * rstd).sum(0)
        dw[-1:] *= 1.03 if bug else 1
        return rstd * (g * w - x * rstd**2 * (g * w * x).mean(-1, keepdim=True)), dw

    return rule(float32_only(primal), vjp), (leaf(16, 48), leaf(48))


@fault("values")
def soft_cap_is_forgotten_in_backward(bug):
    return rule(lambda x: x.clamp(-10, 10).sin(), lambda g, x: g * x.cos() * (bug or x.abs() < 10)), (leaf(5, 6),)


@fault("values")
def leaky_slope_is_missing_for_negative_inputs(bug):
    fn = rule(F.leaky_relu, lambda g, x: torch.where(x > 0, g, g * (0 if bug else 0.01)))
    return fn, ((torch.rand(5, 6) + 0.1).requires_grad_(),)


@fault("mutation")
def cross_entropy_overwrites_its_logits(bug):
    def forward(ctx, x, t):
        loss = F.cross_entropy(x, t)
        ctx.grad = (x.softmax(1) - F.one_hot(t, x.shape[1])) / len(t)
        if bug:
            x.data.copy_(ctx.grad)
        return loss

    return function(forward, lambda ctx, g: (ctx.grad * g, None)), (leaf(6, 11), torch.randint(11, (6,)))


@fault("grad_output")
def clips_its_gradient(bug):
    return rule(torch.sin, lambda g, x: (g.clamp(-5, 5) if bug else g) * x.cos()), (leaf(5, 6),)


@fault("gradient")
def only_the_float32_kernel_is_wrong(bug):
    def vjp(g, x):
        return g * x.cos() * (1.1 if bug and x.dtype == torch.float32 else 1)

    return rule(torch.sin, vjp), (leaf(5, 6),)


@fault("dtype")
def backward_rounds_to_bfloat16_alone(bug):
    return rule(torch.sin, lambda g, x: g * (x.bfloat16() if bug else x).cos().to(g.dtype)), (leaf(16, 16),)


@fault("gradient")
def small_parameter_gets_no_gradient(bug):
    fn = rule(
        lambda x, a: 1e4 * x.sin() + 1e-3 * a * x,
        lambda g, x, a: (g * (1e4 * x.cos() + 1e-3 * a), 1e-3 * (g * x).sum() * (not bug)),
    )
    return fn, (leaf(64, 64), leaf(()))


@fault("gradient")
def straight_through_estimator(bug):
    return (lambda x: x + ((x * 127).round() / 127 - x).detach() if bug else (x * 127).round() / 127), (leaf(8, 8),)


@fault("indices")
def routed_tokens_overwrite_each_other(bug):
    def vjp(g, x, i):
        zeros = torch.zeros_like(x)
        return zeros.scatter_(1, i, g) if bug else zeros.scatter_add_(1, i, g), None

    return rule(lambda x, i: x.gather(1, i), vjp), (leaf(6, 9), torch.rand(6, 9).argsort(1)[:, :3].contiguous())


@fault("layout")
def targets_are_read_as_dense(bug):
    def vjp(g, x, t):
        t = t.as_strided(t.shape, (1,)) if bug else t
        return pullback(lambda x: F.cross_entropy(x, t), g, x), None

    return rule(F.cross_entropy, vjp), (leaf(8, 5), torch.randint(5, (8,)))


@fault("second_order")
def output_is_saved_outside_the_graph(bug):
    def forward(ctx, x):
        ctx.save_for_backward(y := x.sigmoid())
        ctx.copy = y.clone()
        return y

    def backward(ctx, g):
        y = ctx.copy if bug else ctx.saved_tensors[0]
        return g * y * (1 - y)

    return function(forward, backward, once=False), (leaf(5, 6),)


@fault("forward_ad")
def vmap_rule_takes_the_batch_to_be_first(bug):
    class RowSum(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.cumsum(-1)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, g):
            return g.flip(-1).cumsum(-1).flip(-1)

        @staticmethod
        def vmap(info, in_dims, x):
            return (RowSum.apply(x), in_dims[0]) if bug else (RowSum.apply(x.movedim(in_dims[0], 0)), 0)

    return RowSum.apply, (leaf(4, 5),)


@fault("state")
def module_keeps_its_mask_on_itself(bug):
    class Gate(nn.Module):
        def forward(self, x):
            self.slope = slope = x.detach().cos()
            return rule(torch.sin, lambda g, x: g * (self.slope if bug else slope))(x)

    return nn.Sequential(nn.Linear(6, 6), Gate()), (torch.randn(4, 6),)


@fault("nonfinite")
def sinc_divides_zero_by_zero(bug):
    return (lambda x: torch.where(x == 0, 1.0, x.sin() / (x if bug else x.where(x != 0, 1)))), (leaf(5, 6),)


@fault("values")
def norm_forgets_a_weight_of_ones(bug):
    def vjp(g, x, w):
        return (g if bug else g * w) * x.cos(), (g * x.sin()).sum(0)

    return rule(lambda x, w: x.sin() * w, vjp), (leaf(5, 8), torch.ones(8, requires_grad=True))


@fault("gradient")
def bfloat16_only_gate_is_ten_percent_off(bug):
    def primal(a, b):
        if a.dtype != torch.bfloat16:
            raise TypeError("bfloat16 only")
        return (F.silu(a.float()) * b).bfloat16()

    def vjp(g, a, b):
        return pullback(lambda a: primal(a, b), g, a) * (1.1 if bug else 1), g * F.silu(a)

    return rule(primal, vjp), tuple(torch.randn(8, 32).bfloat16().requires_grad_() for _ in range(2))


class Spiking(nn.Module):
    """It keeps its membrane potential from call to call."""

    def __init__(self):
        super().__init__()
        self.linear, self.potential, self.calls = nn.Linear(5, 5), 0.0, []

    def forward(self, x):
        self.calls.append(len(self.calls))
        out = (0.5 * self.potential + self.linear(x)).tanh() * len(self.calls)
        self.potential = out.detach().mean()
        return out


def hilbert(n):
    return (1 / (torch.arange(n)[:, None] + torch.arange(n) + 1.0)).requires_grad_()


def shuffled_sum(x):
    """Sums land in another order on each call, as atomic adds do."""
    return x[torch.from_numpy(np.random.default_rng().permutation(len(x)))].sin().sum(0)


def hidden_float32():
    def primal(x):
        return torch.from_numpy(np.tanh(x.detach().numpy().astype(np.float32))).to(x.dtype)

    return rule(primal, lambda g, x: g * (1 - primal(x) ** 2)), (leaf(9, 7),)


def hidden_float16():
    def primal(x):
        return x + torch.from_numpy(np.sin(x.detach().float().numpy()).astype(np.float16)).to(x.dtype)

    return rule(primal, lambda g, x: g * (1 + x.cos())), (leaf(9, 7),)


def bfloat16_only():
    def primal(x):
        if x.dtype != torch.bfloat16:
            raise TypeError("bfloat16 only")
        return F.silu(x)

    return rule(primal, lambda g, x: pullback(F.silu, g, x)), (torch.randn(32, 64).bfloat16().requires_grad_(),)


def soft_targets():
    def primal(x, p):
        return -(p * x.log_softmax(1)).sum()

    return rule(primal, lambda g, x, p: (g * (x.softmax(1) - p), None)), (leaf(6, 9), torch.randn(6, 9).softmax(1))


def closure_over_a_model():
    model = nn.Sequential(nn.Embedding(20, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
    return lambda ids: model(ids).square(), (torch.randint(20, (12,)),)


def under_autocast():
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))

    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    return fn, (leaf(16, 32),)


def own_generator():
    generator = torch.Generator().manual_seed(5)
    return lambda x: x * torch.rand(x.shape, generator=generator), (leaf(6, 7),)


def newton_root(a):
    x = torch.ones_like(a)
    while ((x * x - a).abs() > 1e-4 * a).any() and (a > 0).all():
        x = (x + a / x) / 2
    return x


def deep_relu_net(dtype):
    layers = [layer for _ in range(6) for layer in (nn.Linear(48, 48), nn.ReLU())]
    return nn.Sequential(*layers).to(dtype), (torch.randn(32, 48).to(dtype),)


def opaque_relu_net():
    def primal(x, w):
        return np.maximum(np.maximum(x @ w, 0) @ w, 0).max(1)

    def vjp(g, x, w):
        with torch.enable_grad():
            x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
            return torch.autograd.grad(((x @ w).relu() @ w).relu().amax(1), (x, w), g)

    return rule(float32_only(primal), vjp), (leaf(20, 12), leaf(12, 12))


TRAPS = {
    "permutation": lambda: (
        rule(lambda x, p: x[p], lambda g, x, p: (g[p.argsort()], None)),
        (leaf(16, 3), torch.randperm(16)),
    ),
    "constant": lambda: (lambda x, w: F.layer_norm(x, (1,), w), (torch.tensor([-4.827], requires_grad=True), leaf(1))),
    "saturated": lambda: (torch.special.ndtr, (torch.tensor([-8.5, 0.3, 1.0], requires_grad=True),)),
    "epsilon_of_the_dtype": lambda: (lambda x: F.rms_norm(x, x.shape[-1:]), (leaf(1),)),
    "work_that_grows_steeply": lambda: (lambda x: torch.combinations(x, 4), (leaf(5),)),
    "no_target_counts": lambda: (F.nll_loss, (leaf(3, 4), torch.tensor([-100, 1, 2]))),
    "ill_conditioned_solve": lambda: (torch.linalg.solve, (hilbert(5), leaf(5, 2))),
    "eigenvalues": lambda: (torch.linalg.eigvalsh, (hilbert(4),)),
    "plain_cholesky": lambda: (torch.linalg.cholesky, ((hilbert(4).detach() + torch.eye(4)).requires_grad_(),)),
    "matrix_exponential": lambda: (torch.matrix_exp, (leaf(5, 5),)),
    "sums_in_any_order": lambda: (shuffled_sum, (leaf(300, 4),)),
    "stateful_module": lambda: (Spiking(), (leaf(3, 5),)),
    "python_and_numpy_randomness": lambda: (lambda x: x.sin() * random.random() + np.random.rand() * x, (leaf(4, 5),)),
    "own_generator": own_generator,
    "gumbel_noise": lambda: (F.gumbel_softmax, (leaf(6, 7),)),
    "hidden_float32": hidden_float32,
    "hidden_float16": hidden_float16,
    "bfloat16_only": bfloat16_only,
    "soft_targets_that_sum_to_one": soft_targets,
    "closure_over_a_model": closure_over_a_model,
    "autocast_inside": under_autocast,
    "iteration_with_a_tolerance": lambda: (newton_root, ((torch.rand(12) + 0.5).requires_grad_(),)),
    "deep_relu_net_in_bfloat16": lambda: deep_relu_net(torch.bfloat16),
    "deep_relu_net_in_float16": lambda: deep_relu_net(torch.float16),
    "float32_only_kinks": opaque_relu_net,
    "median_of_ties": lambda: (
        lambda x: x.contiguous().median(1).values,
        (torch.randint(2, (6, 9)).float().requires_grad_(),),
    ),
    "top_k_gating": lambda: (lambda x: x.topk(min(2, x.shape[1])).values.softmax(-1), (leaf(8, 6),)),
    "cumulative_product_with_zeros": lambda: (lambda x: x.cumprod(1), (torch.randn(4, 9).relu().requires_grad_(),)),
    "true_gradient_is_zero": lambda: (lambda x: x.softmax(-1).sum(), (leaf(4, 9),)),
    "large_mean": lambda: (lambda x: F.layer_norm(x, x.shape[-1:]), ((torch.randn(4, 32) + 1e4).requires_grad_(),)),
    "in_place_on_the_input": lambda: (lambda x: x.mul_(2).relu_(), (leaf(4, 5),)),
    "reentrant_checkpoint": lambda: (lambda x: checkpoint(torch.sin, x, use_reentrant=True), (leaf(4, 5),)),
    "running_statistics_as_arguments": lambda: (
        lambda x, mean, var: F.batch_norm(x, mean, var, training=True),
        (leaf(6, 4), torch.zeros(4), torch.ones(4)),
    ),
    "expanded_input": lambda: (torch.mul, (torch.randn(1, 5).expand(4, 5).requires_grad_(), leaf(4, 5))),
    "sparse_matrix_product": lambda: (
        torch.sparse.mm,
        (torch.randn(5, 4).relu().to_sparse().requires_grad_(), leaf(4, 3)),
    ),
    "attention_with_dropout": lambda: (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True),
        (leaf(2, 3, 5, 8), leaf(2, 3, 5, 8), leaf(2, 3, 5, 8)),
    ),
    "complex_angle_and_modulus": lambda: (
        lambda z: (z.abs(), z.angle(), z.conj().exp()),
        (torch.randn(4, 5, dtype=torch.cfloat, requires_grad=True),),
    ),
    "scatter_to_distinct_places": lambda: (
        lambda x, i: x.new_zeros(20).scatter(0, i, x),
        (leaf(6), torch.randperm(20)[:6]),
    ),
    "hand_written_logistic_loss": lambda: (
        lambda x: x.clamp(min=0) - 0.3 * x + (-x.abs()).exp().log1p(),
        (leaf(5, 6),),
    ),
    "grid_sample": lambda: (
        lambda x, g: F.grid_sample(x, g, align_corners=False),
        (leaf(2, 3, 5, 6), leaf(2, 4, 7, 2)),
    ),
    "cosine_similarity": lambda: (F.cosine_similarity, (leaf(5, 6), leaf(5, 6))),
    "gru_in_bfloat16": lambda: (nn.GRU(6, 8).bfloat16(), (torch.randn(20, 3, 6).bfloat16().requires_grad_(),)),
}
