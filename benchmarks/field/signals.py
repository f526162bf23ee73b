"""Wavelets and filters."""

import pytorch_wavelets as wavelets
from common import LEAVES_GRAPH, case, randn, uniform
from pytorch_wavelets.scatternet.lowlevel import SmoothMagFn
from torchlpc import sample_wise_lpc

case(
    "pytorch-wavelets/dwt_symmetric",
    lambda: (wavelets.DWTForward(wave="db2", mode="symmetric"), randn(1, 1, 128, 128)),
    gradient="bug: backward is not the adjoint of the symmetric padding, so the borders are wrong",
)
case("pytorch-wavelets/dwt1d_zero", lambda: (wavelets.DWT1DForward(wave="db2", mode="zero"), randn(1, 2, 16)))
case(
    "pytorch-wavelets/idwt_zero",
    lambda: (wavelets.DWTInverse(wave="db2"), (randn(1, 2, 5, 5), [randn(1, 2, 3, 5, 5)])),
    subset="bug: the high bands get no gradient unless the low band needs one",
    empty="bug: backward raises on an empty batch",
    sizes="bug: backward raises at a width of 1, where forward returns no columns",
)
case(
    "pytorch-wavelets/idwt1d_periodization",
    lambda: (wavelets.DWT1DInverse("db2", "periodization"), (randn(1, 2, 8), [randn(1, 2, 8)])),
    subset="bug: the high bands get no gradient unless the low band needs one",
    sizes="bug: the gradient is wrong at a length of 1",
)
case("pytorch-wavelets/dtcwt", lambda: (wavelets.DTCWTForward(J=2), randn(1, 1, 16, 16)))
case("pytorch-wavelets/scattering", lambda: (wavelets.ScatLayer(), randn(1, 2, 8, 8)))
case(
    "pytorch-wavelets/smooth_magnitude",
    lambda: (SmoothMagFn.apply, randn(3, 4), randn(3, 4), 0.01),
    subset="bug: backward raises UnboundLocalError when only y needs a gradient",
    second_order=LEAVES_GRAPH,
)
case("torchlpc/lpc", lambda: (sample_wise_lpc, randn(2, 8), uniform(-0.4, 0.4, 2, 8, 2), randn(2, 2)))
