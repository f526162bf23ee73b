"""What an audit costs and finds, on real architectures. `pretrained` downloads models; `memory` compares depths."""

import subprocess
import sys
import warnings
from pathlib import Path

import torch
import transformers as hf
from timing import markdown_header, markdown_row, peak_memory, seconds_per_call

import gradwright

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from architectures import ARCHITECTURES, OneColumnOff, decoder


def stepper(model, loss, autocast=False):
    def step():
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            value = loss()
        value.backward()

    return step


def table(builders):
    print(markdown_header(["Model", "Plain step", "First audited step", "Later steps", "Findings"]))
    for name, build in builders.items():
        for autocast in (False, True):
            model, loss = build()
            step = stepper(model.train(), loss, autocast)
            step()
            plain = min(seconds_per_call(step) for _ in range(4))
            with gradwright.audit(model, raise_exception=False) as report:
                first = seconds_per_call(step)
                later = min(seconds_per_call(step) for _ in range(4))
            found = "; ".join(finding.op for finding in report.findings) or report.verdict
            cells = [f"{plain * 1e3:.0f} ms", f"{first / plain:.1f}x", f"{later / plain:.2f}x", found]
            print(markdown_row([name + ", bfloat16" * autocast, *cells]), flush=True)


def speed():
    table({build.__name__: lambda build=build: build(width=384, layers=6, tokens=160) for build in ARCHITECTURES})


def pretrained():
    def language(name, kind):
        model = kind.from_pretrained(name)
        ids = hf.AutoTokenizer.from_pretrained(name)([__doc__ * 4] * 2, return_tensors="pt").input_ids
        return model, lambda: model(ids, labels=ids).loss

    def vision(name):
        model, images = hf.AutoModelForImageClassification.from_pretrained(name), torch.randn(2, 3, 224, 224)
        return model, lambda: model(images, labels=torch.tensor([1, 2])).loss

    table(
        {
            "distilgpt2": lambda: language("distilbert/distilgpt2", hf.AutoModelForCausalLM),
            "resnet-50": lambda: vision("microsoft/resnet-50"),
        }
    )


def memory(layers=None, audited=""):
    if layers is None:
        print(markdown_header(["Layers, each with a custom function", "Peak, plain", "Extra, audited"]))
        for layers in ("4", "16"):
            command = ["env", "MALLOC_MMAP_THRESHOLD_=65536", sys.executable, __file__, "memory", layers]
            plain, watched = (int(subprocess.check_output([*command, flag])) for flag in ("", "yes"))
            print(markdown_row([layers, f"{plain} MiB", f"{watched - plain} MiB"]))
        return
    model, loss = decoder(width=384, layers=int(layers), tokens=512)
    for block in model.transformer.h:
        block.mlp.register_forward_hook(lambda _, args, output: OneColumnOff.apply(output, 0.0))
    with gradwright.audit(model) if audited else torch.enable_grad():
        stepper(model, loss)()
    print(peak_memory() >> 20)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    globals()[sys.argv[1] if sys.argv[1:] else "speed"](*sys.argv[2:])
