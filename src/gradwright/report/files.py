"""The files that go with a report: the tensors of repro scripts, and the scripts themselves."""

import hashlib
import io
import os
import re
import shutil
from pathlib import Path
from typing import Any

from gradwright.report.model import Report


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradwright"


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """A reader, or a crash, never sees half a file."""
    path = path.resolve()  # A symbolic link stays one.
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(content)
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)


def store_data(values: list[Any]) -> str:
    """Named by its content, so that the same finding gives the same script and no second file."""
    import torch  # The command's own process writes reports without it.

    buffer = io.BytesIO()
    torch.save(values, buffer)
    path = cache_folder() / "repros" / f"{hashlib.sha256(buffer.getbuffer()).hexdigest()[:20]}.pt"
    if not path.exists():
        write_atomically(path, buffer.getbuffer())
    return str(path)


def save_repros(report: Report, folder: Path) -> list[Path]:
    paths = []
    for number, finding in enumerate(report.findings, 1):
        path = folder / f"repro_{number}_{re.sub(r'[^A-Za-z0-9]+', '_', finding.title)[:80]}.py"
        script = finding.repro
        if finding.repro_data is not None and Path(finding.repro_data).exists():
            write_atomically(path.with_suffix(".pt"), Path(finding.repro_data).read_bytes())
            script = script.replace(repr(finding.repro_data), '__file__.removesuffix(".py") + ".pt"')
        write_atomically(path, script.encode())
        paths.append(path)
    return paths
