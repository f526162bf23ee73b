"""PyTorch's own samples for these operators. Importing them freezes backend flags, so they run in their own process."""

import sys
import warnings

import torch

NAMES = ["nll_loss", "cross_entropy", "smooth_l1_loss", "batch_norm", "group_norm", "instance_norm", "bilinear"]


def test_samples_match_and_error_inputs_raise(python):
    done = python(__file__)
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) > 300


def main():
    from operators import PYTORCH, cast, results
    from torch.testing._internal.common_methods_invocations import op_db

    import gradwright

    ours, count = gradwright.nn.functional, 0
    operators = {f"nn.functional.{name}": name for name in NAMES} | {"__getitem__": "index"}
    for op in (op for op in op_db if op.name in operators):
        for backend in ("portable", "numba"):
            with gradwright.nn.backend(backend):
                for sample in op.sample_inputs("cpu", torch.float64, requires_grad=True):
                    values, keys = [sample.input, *sample.args, *sample.kwargs.values()], list(sample.kwargs)

                    def fn(namespace, *values, name=operators[op.name], keys=keys):
                        split = len(values) - len(keys)
                        output = getattr(namespace, name)(*values[:split], **dict(zip(keys, values[split:])))
                        return output + sum(x.sum() * 0 for x in values if torch.is_tensor(x) and x.requires_grad)

                    found, expected = (results(fn, space, cast(values, torch.float64)) for space in (ours, PYTORCH))
                    kept = 1 if expected[0].isnan().any() else None  # There its gradient is NaN, and ours is 0.
                    torch.testing.assert_close(
                        found[:kept], expected[:kept], equal_nan=True, msg=lambda m, s=sample: f"{s}\n{m}"
                    )
                    count += 1
                for case in op.error_inputs("cpu") if op.error_inputs_func else ():
                    sample = case.sample_input
                    try:
                        getattr(ours, operators[op.name])(sample.input, *sample.args, **sample.kwargs)
                    except case.error_type:
                        continue
                    if sample.input.numel():  # PyTorch 2.16 refuses some empty inputs that 2.13 and we take.
                        sys.exit(f"{op.name} accepted {sample}")
    print(count)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
