"""Runs named steps, each under a time limit, and sets their results in a table."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

Command = Sequence[str | int | Path]


class Failed(Exception):
    """A step's verdict, with the reason."""


class Stopped(Failed):
    """A program gave no result: it failed, or ran out of time."""


class OutOfTime(Stopped):
    """The step's seconds ended before its program did."""


class Missed(Exception):
    """Figures that fall short of a goal. They are reported, and fail nothing."""


class Skipped(Exception):
    """Why a step cannot run here."""


def end(process: subprocess.Popen[bytes]) -> None:
    """Ends a process and its group. SIGTERM comes first, since mpirun passes it on to ranks outside the group."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(2)


@dataclass
class Shell:
    log: TextIO
    deadline: float
    printed: str = ""  # by the last command, on both streams

    def run(self, command: Command) -> str:
        """Returns the command's standard output."""
        words = [str(word) for word in command]
        print("$", shlex.join(words), file=self.log, flush=True)
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True)
            try:
                status = process.wait(max(0, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                raise OutOfTime("out of time: a hang, or it needs more --seconds") from None
            finally:
                if process.poll() is None:
                    end(process)
                out.seek(0)
                err.seek(0)
                output = out.read()
                self.printed = output + err.read()
                print(self.printed, file=self.log, flush=True)
        if status != 0:
            # ringfill's own message says more than what mpirun adds after it.
            lines = re.findall(r"^ringfill: .*", self.printed, re.MULTILINE) or self.printed.strip().splitlines()
            raise Stopped(f"status {status}: {lines[-1][:100] if lines else 'no output'}")
        return output


@dataclass
class Step:
    name: str
    weight: float  # about the seconds that it should need
    action: Callable[[Shell], str]  # returns what it found, or raises Failed, Missed or Skipped


@dataclass
class Row:
    name: str
    result: str
    detail: str


def run_step(step: Step, shell: Shell) -> Row:
    print(f"==== {step.name}", file=shell.log)
    try:
        return Row(step.name, "pass", step.action(shell))
    except Skipped as reason:
        return Row(step.name, "skipped", str(reason))
    except Missed as figures:
        return Row(step.name, "missed", str(figures))
    except Failed as reason:
        return Row(step.name, "FAIL", str(reason))
    except Exception as error:  # A missing program or a malformed result must not cost the table.
        traceback.print_exc(file=shell.log)
        return Row(step.name, "FAIL", f"{type(error).__name__}: {error}")


def allowance(shares: list[float], left: float) -> float:
    """The seconds for the first of these steps: up to thrice its share, if that leaves the others half of theirs."""
    return max(shares[0] / 2, min(3 * shares[0], left - sum(shares[1:]) / 2))


def run_steps(steps: list[Step], log: TextIO, seconds: float) -> list[Row]:
    """Shares the seconds out by weight, which is a guess: so a slow step may borrow, but never all that is left."""
    shares = [seconds * step.weight / sum(step.weight for step in steps) for step in steps]
    deadline = time.monotonic() + seconds
    rows = []
    for i, step in enumerate(steps):
        start = time.monotonic()
        row = run_step(step, Shell(log, start + allowance(shares[i:], deadline - start)))
        print(f"{row.name}: {row.result} after {time.monotonic() - start:.0f} s", flush=True)
        print(f"{row.result}: {row.detail}", file=log, flush=True)
        rows.append(row)
    return rows


def table(title: str, rows: list[Row]) -> str:
    width = max(len(row.name) for row in rows)
    lines = [
        f"{row.name:<{width}}  {row.result:<7}  {row.detail}".replace("\n", "\n" + " " * (width + 11)) for row in rows
    ]
    count = Counter(row.result for row in rows)
    totals = f"{count['pass']} passed, {count['FAIL']} failed, {count['skipped']} skipped"
    return "\n".join([title, *lines, totals + (f", {count['missed']} short of a goal" if count["missed"] else "")])
