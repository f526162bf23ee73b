"""The reports of all tasks as one."""

from collections.abc import Mapping

from gradwright.report.model import CheckOutcome, OperatorOutcome, Report
from gradwright.sweep.plan import Catalogue, Plan, Task

_WEIGHT = ("unjudged", "unsupported", "pass", "fail")  # across dtypes, the later status wins


def summarise(plan: Plan, catalogue: Catalogue, done: Mapping[Task, Report]) -> Report:
    whole = Report(f"operators on {plan.device}", "sweep", seed=plan.seed, torch_version=catalogue.torch_version)
    parts = [done[task] for task in catalogue.tasks if task in done]
    operators: dict[str, OperatorOutcome] = {}
    for part in parts:
        whole.findings += part.findings
        (new,) = part.operators
        merged = operators.setdefault(new.name, OperatorOutcome(new.name, new.status, note=new.note))
        if _WEIGHT.index(new.status) > _WEIGHT.index(merged.status):
            merged.status, merged.note = new.status, new.note
        merged.count += new.count
        merged.dtypes += new.dtypes if new.status in ("pass", "fail") else []
        merged.checks |= {name: status for name, status in new.checks.items() if merged.checks.get(name) != "fail"}
    whole.operators = sorted(operators.values(), key=lambda operator: operator.name)
    for name in catalogue.checks:
        if outcomes := [check for part in parts for check in part.checks if check.name == name]:
            has_failed = any(check.status == "fail" for check in outcomes)
            whole.checks.append(
                CheckOutcome(name, "fail" if has_failed else "pass", sum(c.variations for c in outcomes))
            )

    if len(parts) < len(catalogue.tasks):
        whole.undecided = f"only {len(parts)} of {len(catalogue.tasks)} tasks are done. Run the same command to resume."
    elif lost := [part for part in parts if part.undecided]:
        others = f" and {len(lost) - 1} other tasks" * (len(lost) > 1)
        whole.undecided = f"the worker failed on {lost[0].subject}{others}: {lost[0].undecided}"
    elif not any(operator.count for operator in whole.operators) and not whole.findings:
        whole.undecided = "none of the operators could be judged on this device."
    return whole
