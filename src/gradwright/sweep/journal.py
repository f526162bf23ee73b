"""Results on disk as they come, so that an interrupted sweep resumes. A finished sweep leaves none behind."""

import hashlib
import json
import shutil
from importlib.metadata import version

from gradwright.report.files import cache_folder, write_atomically
from gradwright.report.model import Report
from gradwright.sweep.plan import Catalogue, Plan, Task


class Journal:
    """Another plan, another PyTorch or an edited backend gets another journal."""

    def __init__(self, plan: Plan, catalogue: Catalogue) -> None:
        key = repr((plan, catalogue.torch_version, catalogue.sources, version("gradwright")))
        self._folder = cache_folder() / "sweeps" / hashlib.sha256(key.encode()).hexdigest()[:20]

    def read(self) -> dict[Task, Report]:
        entries = (json.loads(path.read_bytes()) for path in self._folder.glob("[!.]*.json"))
        return {Task(*entry["task"]): Report.from_dict(entry["report"]) for entry in entries}

    def add(self, task: Task, report: Report) -> None:
        entry = json.dumps({"task": task, "report": report.to_dict()})
        write_atomically(
            self._folder / f"{task.op}.{task.dtype}.{hashlib.sha256(task.op.encode()).hexdigest()[:6]}.json",
            entry.encode(),
        )

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
