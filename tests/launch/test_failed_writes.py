"""The n-th write of a small job of each command fails, or the job is killed there, for every n. Earlier files stay
whole, the status is not 0, and the same command then leaves what an unbroken job does."""

import csv
import io
import json
import random
import shutil
import signal
import subprocess
from dataclasses import dataclass, field

import pytest
import safetensors.torch

from harness import BUILD, ROOT, command, environment, write_ids
from launch.test_batch import write_batch
from model.checkpoints import build

FAIL_WRITE, UNAVAILABLE = BUILD / "tests/bin/fail_write", 77
EARLIER = b"an earlier file"
RESULTS = (ROOT / "tests/launch/results-version-1.jsonl").read_bytes()
STUDY = (ROOT / "tests/study/version-1.csv").read_bytes()
EVALUATION = (ROOT / "tests/eval/version-1.csv").read_bytes()
UNTIMED = ("test", "model", "task", "length", "depth", "attention", "samples", "tokens", "ranks", "score")
MODEL = "--model ../../model --threads 1"
TINY = "--model random:tiny --threads 1"
METHOD = "--attention window:sink=0,local=64"


@dataclass(frozen=True)
class Job:
    words: str  # it runs in a folder of its own, two below the inputs
    earlier: dict = field(default_factory=dict)
    ranks: int = 1  # with more, nothing is killed and standard output is not struck: both would test mpirun


JOBS = {
    "run": Job(
        f"run {MODEL} --ids-file ../../ids --kv-out kv.safetensors --logits-out out.safetensors --trace-out trace.json",
        dict.fromkeys(["kv.safetensors", "out.safetensors", "trace.json"], EARLIER),
    ),
    "batch": Job(
        f"run {TINY} --batch ../../batch --generate 2 --kv-out . --results-out r.jsonl --resume",
        {"r.jsonl": RESULTS, "y.safetensors": EARLIER},
    ),
    "two ranks": Job(
        f"run {TINY} --ids-file ../../long --kv-out kv.safetensors --results-out r.jsonl --resume",
        {"r.jsonl": RESULTS, "kv.safetensors": EARLIER},
        ranks=2,
    ),
    "calibrate": Job(
        f"calibrate {MODEL} --ids-file ../../long --prompt-file ../../text --keep 1 --out gate.safetensors",
        {"gate.safetensors": EARLIER},
    ),
    "calibrate --max-loss": Job(f"calibrate {MODEL} --ids-file ../../long --prompt-file ../../text --max-loss 50%"),
    "eval perplexity": Job(
        f"eval perplexity {MODEL} {METHOD} --ids-file ../../long --csv rows.csv --map 0,0 --map-out map.safetensors",
        {"rows.csv": EVALUATION, "map.safetensors": EARLIER},
    ),
    "eval needle": Job(
        f"eval needle {MODEL} {METHOD} --length 600 --kind single-key --depth 50 --samples 1 --csv rows.csv"
    ),
    "eval tasks": Job(f"eval tasks {MODEL} {METHOD} --tasks ../../vt.jsonl --out predictions --resume"),
    "eval prompts": Job(
        f"eval needle {MODEL} --length 600 --kind single-key --samples 1 --prompts-out prompts", {"prompts": EARLIER}
    ),
    "bench prefill": Job(f"bench prefill {TINY} --length 128,256 --repeats 1 --out rows.csv", {"rows.csv": STUDY}),
    "report": Job("report rows.csv --out plot --format svg", {"rows.csv": STUDY, "plot-throughput.svg": EARLIER}),
    "tokenize": Job("tokenize --model ../../model --prompt-file ../../text"),
    "plan": Job("plan --model random:tiny --length 1K --cluster h100:2"),
}


@pytest.fixture(scope="module")
def inputs(prompt, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = build("qwen2", folder).rename(folder / "model")
    vocabulary = {chr(i): i for i in range(128)}
    (model / "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}))
    write_ids(folder / "ids", prompt(20))
    write_ids(folder / "long", prompt(300))
    write_batch(folder / "batch", {"x": prompt(9, 1), "y": prompt(12, 2)})
    (folder / "text").write_text("Call me Ishmael. " * 20)
    (folder / "vt.jsonl").write_text(json.dumps({"index": 0, "input": "X is 3. X is", "outputs": ["3"], "length": 9}))
    return folder


def is_added_to(name):
    return name.endswith((".jsonl", ".csv"))


def meaning(name, data):
    """What a file holds, without its times. It raises on a file that is not whole."""
    if name.endswith(".jsonl"):
        return sorted(json.dumps(json.loads(line) | {"ringfill": None}) for line in data.splitlines())
    if name.endswith(".csv"):
        rows = list(csv.DictReader(io.StringIO(data.decode())))
        assert all(None not in row.values() for row in rows), f"{name} has a torn row"
        return {tuple(row.get(column) for column in UNTIMED) for row in rows}
    return json.loads(data)["otherData"] if name.endswith(".json") else data


def same(name, data, other):
    """But for rounding, since a resumed batch is packed in another way."""
    if not name.endswith(".safetensors"):
        return meaning(name, data) == meaning(name, other)
    tensors, others = safetensors.torch.load(data), safetensors.torch.load(other)
    return tensors.keys() == others.keys() and all(
        tensors[key].float().allclose(others[key].float(), rtol=0.01, atol=0.01) for key in tensors
    )


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "stdout")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def attempt(job, folder, n=0, how="fail", share=0.0):
    """The finished process, and the number of writes that it tried. By default none is struck."""
    words = [FAIL_WRITE, str(n), how, str(share), *command(*job.words.split(), ranks=job.ranks)]
    with (folder / "stdout").open("w") as out:
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": out if job.ranks == 1 else subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        settings = environment(RINGFILL_CACHE=folder / "cache")
        done = subprocess.run(words, cwd=folder, env=settings, text=True, timeout=300, check=False, **streams)
    if done.returncode == UNAVAILABLE:
        pytest.skip(f"seccomp cannot hand system calls to a supervisor here: {done.stderr}")
    return done, int(done.stderr.split()[-1])


def set_up(job, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, data in job.earlier.items():
        (folder / name).write_bytes(data)


def assert_whole(job, left, finished, killed):
    """Each file is the earlier one or the finished one. One that is added to may be between them."""
    assert job.earlier.keys() <= left.keys()
    for name, data in left.items():
        if name.endswith(".part"):
            assert killed, f"{name} is left"
        elif "unfinished-" in name or name.startswith("cache/evaluations/"):
            continue  # the job's own log
        elif is_added_to(name):
            torn = killed and name.endswith(".jsonl")  # the next job must mend that
            lines = data[: data.rfind(b"\n") + 1] if torn else data
            before, now, after = (set(meaning(name, d)) for d in (job.earlier.get(name, b""), lines, finished[name]))
            assert before <= now <= after, name
        else:
            assert data == job.earlier.get(name) or same(name, data, finished[name]), name


@pytest.mark.parametrize("name", JOBS)
def test_every_write(name, inputs):
    if name == "report" and not shutil.which("gnuplot"):
        pytest.skip("gnuplot is not installed")
    job, folder, chance = JOBS[name], inputs / "jobs" / name, random.Random(name)
    set_up(job, folder)
    done, writes = attempt(job, folder)
    assert done.returncode == 0 and writes > 0, done.stderr
    finished = files_in(folder)

    for n in range(1, writes + 1):
        resumed = chance.choice(["fail", "kill"])
        for how in ("fail", "kill") if job.ranks == 1 else ("fail",):
            print(f"{how} at write {n} of {writes}")
            set_up(job, folder)
            done, tried = attempt(job, folder, n, how, chance.random())
            if tried < n:  # a figure is written in the pieces that gnuplot's pipe happens to give
                assert name == "report" and done.returncode == 0, done.stderr
            elif how == "kill":
                assert done.returncode == 128 + signal.SIGKILL, done.stderr
            else:
                assert done.returncode == 1 and "No space left on device" in done.stderr, done.stderr
            assert_whole(job, files_in(folder), finished, killed=how == "kill")
            if how != resumed:
                continue
            done, _ = attempt(job, folder)
            left = files_in(folder)
            assert done.returncode == 0 and left.keys() == finished.keys(), done.stderr
            assert all(same(name, left[name], finished[name]) for name in left)
