"""The fixed parts of repro scripts: helpers, and a body for each way in which a fault shows."""

# A script gets the helpers that its own code names.
HELPERS = {
    "tensors_in": """
def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value.to_dense(masked_grad=False) if value.layout != torch.strided else value]
    if hasattr(value, "items") or hasattr(value, "__dataclass_fields__"):
        value = list((value if hasattr(value, "items") else vars(value)).values())
    return [t for item in value for t in tensors_in(item)] if isinstance(value, (list, tuple)) else []
""",
    "backward": """
def backward(outputs, inputs, grad_outputs, **options):
    pairs = [(y, g) for y, g in zip(outputs, grad_outputs) if g is not None and y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    ys, gs = [y for y, _ in pairs], [g for _, g in pairs]
    found = iter(torch.autograd.grad(ys, wanted, gs, allow_unused=True, **options) if pairs else [])
    gradients = [next(found, None) if x.requires_grad else None for x in inputs]
    dense = [(torch.zeros_like(x) if g is None else g).to_dense() for x, g in zip(inputs, gradients)]
    return [g if x.requires_grad else None for x, g in zip(inputs, dense)]
""",
    "laid_out": """
def laid_out(values, strides, offset, view):
    span = 1 + sum(stride * max(size - 1, 0) for stride, size in zip(strides, values.shape))
    gap = float("nan") if values.is_floating_point() or values.is_complex() else values.min().item()
    tensor = values.new_full((offset + max(span, values.numel()),), gap).as_strided(values.shape, strides, offset)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    tensor[once].copy_(values[once])
    return tensor if view else tensor.detach()
""",
    "install": """
def install(module, positions, inputs):
    for name, position in positions.items():
        path, _, key = name.rpartition(".")
        owner = module.get_submodule(path)
        (owner._parameters if key in owner._parameters else owner._buffers)[key] = inputs[position]
""",
    "widened": """
def widened(tensors):
    return [t.double() if t.is_floating_point() else t.cdouble() if t.is_complex() else t for t in tensors]
""",
    "one_hot": """
def one_hot(like, index, value):
    direction = torch.zeros(like.shape, dtype=like.dtype)
    direction[index] = value
    return direction.to(like.device)
""",
    "dot": """
def dot(a, b):
    a, b = a.detach().cpu().to(torch.cdouble), b.detach().cpu().to(torch.cdouble)
    return (a.conj() * b)[b != 0].sum().real.item()
""",
}

_FORWARD = """
inputs, grad_outputs = example()
outputs = forward(inputs)
"""
_FOUND = "found = (outputs, backward(outputs, inputs, grad_outputs)){pick}{element}\n"
_CONTROL = """
inputs, grad_outputs = control()
outputs = {control_forward}(inputs)
"""
_EXPECTED = "expected = (outputs, backward(outputs, inputs, grad_outputs)){pick}{element}\n"
_VERDICT = """
print("found   ", found)
print("expected", expected)
assert abs(found - expected) <= {allowed} or str(found) == str(expected), "the fault is there"
"""
_DIFFERENCE = """
inputs, grad_outputs = example()
direction = {direction}
found = dot(backward(forward(inputs), inputs, grad_outputs)[{operand}], direction)


def moved(distance):
    inputs, grad_outputs = example()
    inputs = {widen}(inputs)
    inputs[{operand}] = inputs[{operand}] + distance * direction.to(inputs[{operand}])
    return sum(dot(y, g) for y, g in zip(forward(inputs), grad_outputs) if g is not None)


expected = (moved({step}) - moved(-{step})) / (2 * {step})
"""
# What happens between forward and the backward that is looked at.
_BETWEEN = {
    "pair": "",
    "twice": "backward(outputs, inputs, grad_outputs, retain_graph=True)\n",
    "interleaved": "forward([x * 0.7 if x.requires_grad else x for x in example()[0]])\n",
    "redrawn": "torch.manual_seed({other_seed})\n",
}
_COMPILED = "fn, eager = torch.compile(fn, options=dict(fallback_random=True)), fn\n"
_SHAPES = (
    "found = [(y.shape, y.dtype) for y in outputs]\n"
    + _CONTROL
    + "assert found == [(y.shape, y.dtype) for y in outputs], found\n"
)
_RUNS = "backward(outputs, inputs, grad_outputs)\n"

RECIPES = {
    **{name: _FORWARD + step + _FOUND + _CONTROL + _EXPECTED + _VERDICT for name, step in _BETWEEN.items()},
    **{f"{name} runs": _FORWARD + step + _RUNS for name, step in _BETWEEN.items()},
    "runs": _FORWARD + _RUNS,
    "finite": _FORWARD + 'assert all(y.isfinite().all() for y in outputs), "the fault is there"\n',
    "finite gradient": _FORWARD
    + "gradients = [g for g in backward(outputs, inputs, grad_outputs) if g is not None]\n"
    + 'assert all(g.isfinite().all() for g in gradients), "the fault is there"\n',
    "shapes": _FORWARD + _SHAPES,
    "difference": _DIFFERENCE + _VERDICT,
    "unwritten": "torch.use_deterministic_algorithms(True, warn_only=True)  # This fills fresh memory with NaN.\n"
    + _DIFFERENCE
    + _VERDICT,
    "scaled": _FORWARD + _FOUND + _CONTROL + _EXPECTED + "expected *= {factor}\n" + _VERDICT,
    "compiled": _COMPILED + _FORWARD + _FOUND + "fn = eager\n" + _CONTROL + _EXPECTED + _VERDICT,
    "compiled runs": _COMPILED + _FORWARD + _RUNS,
    "aliased": _FORWARD
    + _FOUND
    + _CONTROL
    + """gradients = backward(outputs, inputs, grad_outputs)
gradients = [sum(gradients[i] for i in {group}) if j == {operand} else g for j, g in enumerate(gradients)]
expected = (outputs, gradients){pick}{element}
"""
    + _VERDICT,
    "overwrites": """
inputs, grad_outputs = example()
victim = (inputs + grad_outputs)[{victim}]
expected = victim.flatten(){flat_element}
backward(forward(inputs), inputs, grad_outputs)
found = victim.flatten(){flat_element}
"""
    + _VERDICT,
    "jvp": """
inputs, grad_outputs = example()
direction = {direction}
expected = dot(backward(forward(inputs), inputs, grad_outputs)[{operand}], direction)
with torch.autograd.forward_ad.dual_level():
    inputs[{operand}] = torch.autograd.forward_ad.make_dual(inputs[{operand}], direction)
    tangents = [torch.autograd.forward_ad.unpack_dual(y).tangent for y in forward(inputs)]
found = sum(dot(t, g) for t, g in zip(tangents, grad_outputs) if t is not None and g is not None)
"""
    + _VERDICT,
    "vmap": """
inputs, grad_outputs = example()
dims = {batch_dims}
batch = [torch.stack([x.detach() / 2, x], dims[i]) if i in dims else x for i, x in enumerate(inputs)]
outputs = [y[1] for y in torch.vmap(forward, ([dims.get(i) for i in range(len(inputs))],))(batch)]
"""
    + _FOUND
    + _CONTROL
    + _EXPECTED
    + _VERDICT,
}
WITH_CONTROL = {name for name, body in RECIPES.items() if "control()" in body}


def without_values(recipe: str, symptom: str) -> str:
    """The recipe for a fault that has no wrong element: something raised or crashed, or a shape is wrong."""
    if symptom == "nonfinite":
        return recipe
    if symptom == "differs":
        return "shapes"
    return f"{recipe} runs" if f"{recipe} runs" in RECIPES else "runs"
