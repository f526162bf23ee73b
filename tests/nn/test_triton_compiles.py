"""Every Triton kernel compiles for sm_80 and sm_90. That needs no GPU, but a process without the interpreter."""

import json
import re

import pytest
import torch


def test_every_kernel_compiles_ahead_of_time(python, tmp_path):
    pytest.importorskip("triton")
    done = python(__file__, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr[-4000:]
    count, missed, vectorised = json.loads(done.stdout)
    assert count == 10 and not missed
    assert len(vectorised) == 3 and min(vectorised.values()) >= 2  # Forward and backward move 16 bytes at once.


def compiled_for(capability, launch, arguments):
    """The binary that this launch would ask for."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    signature, constants, aligned = {}, {}, {}
    for parameter, value in zip(launch.kernel.params, (*arguments, *launch.constants), strict=True):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = parameter.annotation_type or mangle_type(value)
            if not parameter.do_not_specialize:
                aligned[parameter.num,] = [["tt.divisibility", 16]]
    source = ASTSource(launch.kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=launch.options)


def main():
    import triton
    from operators import CALLS, call, cast, last, norm
    from zoo.faults import leaf

    import gradwright
    from gradwright.nn.gpu import class_kernels, launch, normalize_kernel, reduction, smooth_l1, take

    seen = set()

    def compile_in_place_of_launching(launch, *arguments):
        seen.add(launch.kernel)
        if launch.kernel is take._flatten:  # PyTorch follows these positions.
            arguments[2].zero_()
        for capability in (80, 90) if dtype == torch.bfloat16 else (90,):
            binary = compiled_for(capability, launch, arguments)
            assert binary.asm["cubin"]
        if arguments[0].numel() > 100_000 and any(not p.do_not_specialize for p in launch.kernel.params[:1]):
            moves = re.findall(r"(?:ld|st)\.global\.v4", binary.asm["ptx"])
            vectorised[name] = vectorised.get(name, 0) + bool(moves)

    launch.IS_INTERPRETED, launch.Launch.through_triton = True, compile_in_place_of_launching
    large = {
        "odd rows": lambda: call("cross_entropy", leaf(31, 5003), torch.randint(5003, (31,))),
        "odd planes": lambda: norm("batch_norm", leaf(40, 3, 45, 47), training=True),
        "large, channels last": lambda: call("group_norm", last(leaf(2, 64, 45, 47)), 4),
    }
    few = ("nll", "entropy, probabilities", "smooth l1", "batch", "rows")
    some = (*few, *large, "entropy, spatial", "smooth l1, each", "batch, evaluating", "pairs")
    vectorised = {}
    with gradwright.nn.backend("triton"):
        for dtype, names in ((torch.bfloat16, some), (torch.float32, few), (torch.float64, few)):
            for name in names:
                fn, args = (CALLS | large)[name]()
                args = cast(args, dtype)
                for create_graph in (False, True):
                    output = fn(gradwright.nn.functional, *args)
                    (gradient,) = torch.autograd.grad(
                        output, args[0], torch.ones_like(output), create_graph=create_graph
                    )
                if gradient.requires_grad and name in ("batch", "batch, evaluating", "rows"):
                    gradient.sum().backward()
    modules = (class_kernels, normalize_kernel, reduction, smooth_l1, take)
    jitted = [k for m in modules for k in vars(m).values() if isinstance(k, triton.JITFunction)]
    missed = [k.__name__ for k in jitted if k.do_not_specialize and k not in seen]
    print(json.dumps([len(seen), missed, vectorised]))


if __name__ == "__main__":
    main()
