"""Usage: PYTHONPATH=tests python tests/launch/measure_planning.py [--model M] [--length N] [--repeats N] PART...

Measures the figures of docs/performance.md on two idle cores. It needs root, for a cgroup and two test hosts.
`unequal` runs a rank with half a core's time beside a full one. `plan` sets predictions beside real runs.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from cluster.hosts import two_hosts
from harness import MPIRUN, RINGFILL, environment, report, write_ids

CORES = sorted(os.sched_getaffinity(0))[:2]
FULL = [["taskset", "-c", core] for core in CORES]


@contextmanager
def half_a_core():
    """The words that start a program with 5 ms in every 10 on the second core."""
    unified = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    group = Path("/sys/fs/cgroup", "" if unified else "cpu", f"ringfill-{os.getpid()}")
    limits = {"cpu.max": "5000 10000"} if unified else {"cpu.cfs_period_us": "10000", "cpu.cfs_quota_us": "5000"}
    group.mkdir()
    try:
        for name, value in limits.items():
            (group / name).write_text(value)
        yield ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "sh", *FULL[1]]
    finally:
        group.rmdir()


def on(*ranks):
    """Gives the command for some arguments, with a rank behind each of these lists of words."""
    return lambda *arguments: [
        *MPIRUN,
        *[word for rank in ranks for word in (":", "-np", 1, *rank, RINGFILL, *arguments)][1:],
    ]


def ask(launch, *arguments):
    words = [str(word) for word in launch(*arguments, "--threads", 1, "--json")]
    return json.loads(subprocess.check_output(words, env=environment(), stdin=subprocess.DEVNULL))


def unequal(job, options):
    with half_a_core() as half:
        cases = {
            "a full core": (on(FULL[0]), []),
            "half a core": (on(half), []),
            "both, dealt": (on(FULL[0], half), []),
            "both, zigzag": (on(FULL[0], half), ["--layout", "zigzag"]),
        }
        rounds = [[ask(launch, *job, *flags) for launch, flags in cases.values()] for _ in range(options.repeats)]
    assert len({run["requests"][0]["next_token"] for runs in rounds for run in runs}) == 1
    speeds = [statistics.median(run["tokens_per_second"] for run in runs) for runs in zip(*rounds, strict=True)]
    for name, speed in zip(cases, speeds, strict=True):
        print(f"{name:24} {speed:7.1f} tokens/s {speed / sum(speeds[:2]):7.1%} of the summed speed")


def compare(name, launch, job, options):
    predicted, measured = [], []
    for _ in range(options.repeats):
        flags = ask(launch, "bench", "rates", "--model", options.model)["flags"]
        plan = report("plan", "--model", options.model, "--length", options.length, *flags)
        predicted.append(plan["seconds"]["prefill"])
        measured.append(ask(launch, *job)["seconds"]["prefill"])
    guess, truth = statistics.median(predicted), statistics.median(measured)
    print(f"{name:24} predicted {guess:6.2f} s, measured {truth:6.2f} s {guess / truth - 1:+7.1%}  {plan['bound_by']}")


def plan(job, options):
    compare("one rank", on(FULL[0]), job, options)
    compare("two ranks", on(*FULL), job, options)
    with half_a_core() as half:
        compare("a full core and a half", on(FULL[0], half), job, options)
    with two_hosts(rate="50mbit") as hosts:
        compare("two hosts at 50 Mbit/s", lambda *arguments: [*hosts.mpirun(), RINGFILL, *arguments], job, options)


def main():
    parts = {"unequal": unequal, "plan": plan}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("parts", nargs="+", choices=parts)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ids = write_ids(Path(folder, "ids.json"), (i * i % 509 for i in range(options.length)))
        for part in options.parts:
            parts[part](["run", "--model", options.model, "--ids-file", ids], options)


if __name__ == "__main__":
    main()
