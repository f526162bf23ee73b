"""A report as JUnit XML: a test case for each check, or for each operator."""

from collections import defaultdict
from xml.etree import ElementTree

from gradwright.report.model import Report
from gradwright.report.text import details, printable


def to_junit(report: Report) -> str:
    findings = defaultdict(list)
    for finding in report.findings:
        findings[finding.op or finding.check].append(finding)
    rows: list[tuple[str, str, str]] = [(o.name, o.status, o.note) for o in report.operators] or [
        (c.name, c.status, c.note) for c in report.checks
    ]
    listed = {name for name, _, _ in rows}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(report.subject))
    for name, status, note in rows + [(name, "fail", "") for name in findings if name not in listed]:
        case = ElementTree.SubElement(suite, "testcase", classname=f"gradwright.{report.kind}", name=printable(name))
        if new := [finding for finding in findings[name] if finding.known is None]:
            failure = ElementTree.SubElement(case, "failure", message=printable(new[0].summary), type=new[0].check)
            lines = [
                line for f in new for line in (f"[{f.check}] {f.summary}", *(": ".join(row) for row in details(f)))
            ]
            failure.text = "\n".join(map(printable, lines))
        elif status != "pass":
            reason = f"known: {findings[name][0].known}" if findings[name] else note or "reported under another check"
            ElementTree.SubElement(case, "skipped", message=printable(reason))
    for entry in report.fixed:
        case = ElementTree.SubElement(suite, "testcase", classname="gradwright.baseline", name=printable(entry))
        ElementTree.SubElement(case, "failure", message="It now passes. Remove it from the baseline.")
    if report.undecided:
        case = ElementTree.SubElement(suite, "testcase", classname=f"gradwright.{report.kind}", name="verdict")
        ElementTree.SubElement(case, "error", message=printable(report.undecided))
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(list(suite.iter(tag)))))
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
