"""Usage: skips.py ALLOWED REPORT.xml...

Lists the tests that CTest's and pytest's JUnit reports show as skipped, and fails if ALLOWED does not allow one.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

FORBIDDEN = "NOT ALLOWED"
NAMED = (FORBIDDEN, "a model cannot be downloaded")  # the other kinds are only counted

Skip = tuple[str, str]  # a test, and its reason


def read_allowed(path: Path) -> list[tuple[str, str]]:
    """Each pattern, with the heading that it stands under."""
    allowed, heading = [], ""
    for line in path.read_text().splitlines():
        if line.startswith("["):
            heading = line.strip("[]")
        elif line and not line.startswith("#"):
            allowed.append((line, heading))
    return allowed


def skips_within(program: str, output: str) -> Iterator[Skip]:
    """A cmocka program passes though it skips some of its cases. It prints any reason before the mark."""
    case, reason = "", ""
    for line in output.splitlines():
        mark, text = line[:13], line[13:]
        if mark == "[ RUN      ] ":
            case, reason = text, "no reason is given"
        elif mark != "[  SKIPPED ] ":
            reason = line
        elif text == case:
            yield f"{program}.{case}", reason
            case = ""
        elif " " in text and "test(s), listed below" not in text:  # the program's own line, and not cmocka's summary
            yield program, text


def skips_in(report: Path) -> Iterator[Skip]:
    for case in ElementTree.parse(report).iter("testcase"):
        group, name, output = case.get("classname"), case.get("name", ""), case.findtext("system-out", "")
        skipped = case.find("skipped")
        if case.get("status") is None:  # pytest's
            if skipped is not None:
                yield f"{group}.{name}", skipped.get("message", "")
        elif skipped is not None or case.get("status") == "disabled":
            yield name, output.strip()
        else:
            yield from skips_within(name, output)


def main() -> int:
    allowed, kinds = read_allowed(Path(sys.argv[1])), defaultdict(list)
    for report in map(Path, sys.argv[2:]):
        if not report.exists():
            kinds[FORBIDDEN].append((str(report), "there is no such report, so its tests did not run"))
            continue
        for test, reason in skips_in(report):
            headings = (heading for pattern, heading in allowed if re.search(pattern, f"{test}: {reason}"))
            kinds[next(headings, FORBIDDEN)].append((test, reason))

    for heading in sorted(kinds, key=lambda heading: (heading == FORBIDDEN, heading in NAMED, heading)):
        print(f"skipped, {heading}: {len(kinds[heading])}")
        if heading in NAMED:
            for test, reason in kinds[heading]:
                print(f"    {test}: {' '.join(reason.split())[:120]}")
    return int(FORBIDDEN in kinds)


if __name__ == "__main__":
    sys.exit(main())
