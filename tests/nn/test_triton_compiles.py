"""Every Triton kernel compiles for sm_80 and sm_90. That needs no GPU, but a process without the interpreter."""

import json

import pytest
import torch


def test_every_kernel_compiles_ahead_of_time(python, tmp_path):
    pytest.importorskip("triton")
    done = python(__file__, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr[-4000:]
    compiled, defined = json.loads(done.stdout)
    assert compiled == defined and len(defined) == 8


def main():
    import triton
    from operators import CALLS, cast
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    import gradwright
    from gradwright.nn.gpu import class_losses, normalize, smooth_l1, take, tiles

    seen = set()

    def compile_in_place_of_launching(kernel, programs, *args, **constants):
        arguments = dict(zip(kernel.arg_names, args))
        types = {
            p.name: p.annotation_type or mangle_type(arguments[p.name]) for p in kernel.params if not p.is_constexpr
        }
        # A launch makes a constant of every integer that is 1.
        constants |= {name: 1 for name, value in arguments.items() if type(value) is int and value == 1}
        signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
        flags = tuple(
            value
            for name, value in constants.items()
            if name.isupper() and name not in ("CHANNELS", "POSITIONS", "BLOCK")
        )
        if (key := (f"{kernel.fn.__module__}.{kernel.__name__}", args[0].dtype, flags)) not in seen:
            seen.add(key)
            for capability in (80, 90):
                binary = triton.compile(
                    ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32)
                )
                assert binary.asm["cubin"]

    tiles.launch = compile_in_place_of_launching
    with gradwright.nn.backend("triton"):
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            for name, build in CALLS.items():
                if dtype == torch.bfloat16 or name in ("nll", "entropy, probabilities", "smooth l1", "batch", "rows"):
                    fn, args = build()
                    args = cast(args, dtype)
                    for create_graph in (False, True):
                        output = fn(gradwright.nn.functional, *args)
                        (gradient,) = torch.autograd.grad(
                            output, args[0], torch.ones_like(output), create_graph=create_graph
                        )
                    if gradient.requires_grad:
                        gradient.sum().backward()
    modules = (class_losses, normalize, smooth_l1, take)
    jitted = [(m.__name__, k) for m in modules for k in vars(m).values() if isinstance(k, triton.JITFunction)]
    defined = [
        f"{m}.{k.__name__}" for m, k in jitted if k.fn.__module__ == m and k.fn.__annotations__["return"] is None
    ]
    print(json.dumps([sorted({name for name, _, _ in seen}), sorted(defined)]))


if __name__ == "__main__":
    main()
