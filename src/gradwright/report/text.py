"""A report as lines of text, each with a style for a terminal that has colour."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from gradwright.report.model import Finding, Report

STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

Line = tuple[int, str, str]  # indent, text, style


def printable(text: str) -> str:
    """Users' names and messages may hold line breaks and escape codes, which must not act."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def to_text(report: Report) -> str:
    return "\n".join(" " * indent + text for indent, text, _ in lines(report))


def lines(report: Report) -> Iterator[Line]:
    for indent, text, style in _lines(report):
        yield indent, printable(text), style


def headline(report: Report) -> str:
    new = sum(finding.known is None for finding in report.findings)
    counts = [count(new, "finding")] * bool(new) + [f"{len(report.findings) - new} known"] * (
        new < len(report.findings)
    )
    return f"{report.subject}: {report.verdict}" + (f" ({', '.join(counts)})" if counts else "")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def details(finding: Finding) -> list[tuple[str, str]]:
    """What every rendering says of a finding after its summary."""
    others = "; ".join(finding.also[:1]) + "; ..." * (len(finding.also) > 1)
    rows = {
        "Module": None if finding.module is None else finding.module or "(the model itself)",
        "Dtype": finding.dtype,
        "Source": finding.source,
        "Variation": finding.variation or ("none, the example as given" if finding.op is None else None),
        "Likely cause": finding.cause,
        "On the CPU": {None: None, True: "the same fault", False: "right"}[finding.cpu_too],
        "Also shown by": finding.also and f"{count(len(finding.also), 'other variation')} ({others})",
        "Known": finding.known,
    }
    return [(label, text) for label, text in rows.items() if text]


def coverage(report: Report) -> list[str]:
    """What was looked at, and what was not."""
    sentences = [f"Undecided: {report.undecided}"] * bool(report.undecided)
    if report.resolution is not None and not report.findings:
        sentences.append(f"A relative error of {report.resolution:.0e} in the gradient would have been caught.")
    if report.ran:
        variations = sum(check.variations for check in report.checks)
        sentences.append(
            f"Ran {count(len(report.ran), 'check')} on {count(variations, 'variation')}: {', '.join(report.ran)}."
        )
    reasons = defaultdict(list)
    for check in report.checks:
        if check.note:
            reasons["Skipped" if check.status == "skipped" else "Partly ran", check.note].append(check.name)
    if report.operators:
        tally = Counter(operator.status for operator in report.operators)
        sentences.append(
            f"{count(len(report.operators), 'operator')}: {', '.join(f'{n} {s}' for s, n in tally.items())}."
        )
    for operator in report.operators:
        if operator.status in ("unjudged", "unsupported"):
            reasons[operator.status.capitalize(), operator.note].append(operator.name)
    sentences += [f"{what} {', '.join(names)}: {reason}" for (what, reason), names in reasons.items()]
    return sentences + report.notes


def _lines(report: Report) -> Iterator[Line]:
    yield 0, headline(report), STYLES[report.verdict]
    for number, finding in enumerate(report.findings, 1):
        if finding.known is None:
            yield 0, "", ""
            yield 0, f"{number}. [{finding.title}] {finding.summary}", "bold"
            for label, text in details(finding):
                yield 3, f"{label}: {text}", ""
    for entry in report.fixed:
        yield 0, f"Now passes: {entry}. Remove the entry, or add --update-baseline.", "bold"
    yield 0, "", ""
    for sentence in coverage(report):
        yield 0, sentence, "dim"
