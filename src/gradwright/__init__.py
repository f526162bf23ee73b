"""Find wrong gradients in PyTorch functions, training steps and device backends."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwright import nn
    from gradwright.api import check
    from gradwright.auditing.session import audit
    from gradwright.dropin.api import gradcheck, gradgradcheck
    from gradwright.errors import GradientError, UsageError
    from gradwright.report.model import Finding, Report

__all__ = ["Finding", "GradientError", "Report", "UsageError", "audit", "check", "gradcheck", "gradgradcheck", "nn"]

# Each name loads on first use, so that importing the package, or asking the command for help, is instant.
_HOMES = {
    "audit": "auditing.session",
    "check": "api",
    "gradcheck": "dropin.api",
    "gradgradcheck": "dropin.api",
    "GradientError": "errors",
    "UsageError": "errors",
    "Finding": "report.model",
    "Report": "report.model",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module(f"{__name__}.nn")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
