"""Where `gradwright.gradcheck` and PyTorch's disagree on the float64 samples of `op_db`. Arguments: operator names."""

import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gradwright

SAMPLES = 12  # of each operator
LARGEST = 400  # elements, since PyTorch's checker builds the whole Jacobian


def outcome(checker, fn, inputs):
    try:
        return "pass" if checker(fn, inputs, raise_exception=False) else "fail"
    except Exception as error:
        return type(error).__name__


def compare(op):
    torch.manual_seed(0)
    for sample in list(op.sample_inputs("cpu", torch.float64, requires_grad=True))[:SAMPLES]:
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        if not places or sum(leaves[i].numel() for i in places) > LARGEST:
            continue

        def fn(*tensors):
            given = dict(zip(places, tensors))
            first, args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
            result = sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, first, *args, **kwargs))
            return tuple(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))

        inputs = tuple(leaves[i] for i in places)
        yield outcome(torch.autograd.gradcheck, fn, inputs), outcome(gradwright.gradcheck, fn, inputs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    total = Counter()
    for op in op_db:
        is_chosen = op.name in (sys.argv[1:] or [op.name])
        if is_chosen and op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu"):
            pairs = Counter(compare(op))
            total += pairs
            for (theirs, ours), count in pairs.items():
                if theirs != ours:
                    print(f"{op.full_name}: PyTorch {theirs}, gradwright {ours} ({count} samples)", flush=True)
    agreed = sum(count for (theirs, ours), count in total.items() if theirs == ours)
    print(f"They agree on {agreed} of {total.total()} samples.")
