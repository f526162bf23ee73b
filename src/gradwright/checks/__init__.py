"""One question in each file. A check takes an `Exam`, yields faults, and raises `Skip` where it does not apply."""

from collections.abc import Callable, Iterator

from gradwright.checks import (
    aliasing,
    compiled,
    device,
    empty,
    forward_ad,
    grad_output,
    gradient,
    indices,
    layout,
    mutation,
    nonfinite,
    precision,
    reentrant,
    reference,
    second_order,
    shape,
    sizes,
    state,
    subset,
    values,
)
from gradwright.exam import Exam
from gradwright.fault import Fault

CHECKS: dict[str, Callable[[Exam], Iterator[Fault]]] = {
    "gradient": gradient.check,
    "grad_output": grad_output.check,
    "reentrant": reentrant.check,
    "shape": shape.check,
    "second_order": second_order.check,
    "layout": layout.check,
    "sizes": sizes.check,
    "empty": empty.check,
    "values": values.check,
    "indices": indices.check,
    "nonfinite": nonfinite.check,
    "mutation": mutation.check,
    "subset": subset.check,
    "state": state.check,
    "aliasing": aliasing.check,
    "precision": precision.check,
    "forward_ad": forward_ad.check,
    "device": device.check,
    "compile": compiled.check,
    "reference": reference.check,
}
