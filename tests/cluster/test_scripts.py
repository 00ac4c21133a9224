"""What the scripts of launch/slurm ask of ringfill and of Slurm, with stand-ins that note their words."""

import json
import os

import pytest

from harness import RINGFILL, ROOT, environment, finish

SCRIPTS = ROOT / "launch/slurm"
NOTER = '#!/bin/sh\necho "${0##*/} $* TMPDIR=$TMPDIR" >>calls\n'
JOB = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 2, "SLURM_CPUS_PER_TASK": 4}
JOB |= {f"SLURM_CPUS_PER_TASK_HET_GROUP_{half}": 4 for half in (0, 1)}


@pytest.fixture
def call(tmp_path, monkeypatch):
    """call(script, words...) gives the finished process, and the words of each call of srun, sbatch and ringfill."""
    monkeypatch.chdir(tmp_path)
    for name in ("srun", "sbatch", "ringfill"):
        (tmp_path / name).write_text(NOTER)
        (tmp_path / name).chmod(0o755)

    def run(script, *words, **variables):
        (tmp_path / "calls").write_text("")
        env = environment(**{"PATH": f"{tmp_path}:{os.environ['PATH']}", "RINGFILL": "./ringfill"} | variables)
        done = finish([str(word) for word in (SCRIPTS / script, *words)], env)
        return done, [line.replace("=", " ").split() for line in (tmp_path / "calls").read_text().splitlines()]

    return run


def values(words, flag):
    return [words[at + 1] for at, word in enumerate(words) if word == flag]


@pytest.mark.parametrize(
    ("script", "flag", "default"),
    [
        ("prefill.sh", "--truncate", "128K"),
        ("calibrate.sh", "--truncate", "128K"),
        ("mixed.sh", "--truncate", "128K"),
        ("scaling.sh", "--length", "8K,32K,128K"),
        ("scaling.sh", "--out", "scaling-7.csv"),
        ("batch.sh", "--results-out", "results-7.jsonl"),
    ],
)
def test_the_users_flag_wins(script, flag, default, call):
    halves = 2 if script == "mixed.sh" else 1
    for words, expected in [([], default), ([flag, "mine"], "mine"), ([f"{flag}=mine"], "mine")]:
        done, (launch, *_) = call(script, "--model", "M", *words, "--json", **JOB)
        assert done.returncode == 0, done.stderr
        assert values(launch, flag) == [expected] * halves
        assert values(launch, "--model") == ["M"] * halves and "--json" in launch


def test_scaling_plots_the_users_table(call):
    assert call("scaling.sh", "--out", "mine.csv", **JOB)[1][1][:3] == ["ringfill", "report", "mine.csv"]


def test_the_papers_script_takes_the_users_model(call):
    assert "hf download a/mine\n" in call("bsfa_paper.sh", "--model=a/mine", "--downloads", MODEL="a/other")[0].stdout


def test_both_halves_of_a_mixed_job_are_unbound(call):
    (launch,) = call("mixed.sh", **JOB)[1]
    middle = launch.index(":")
    assert values(launch[:middle], "--cpu-bind") == values(launch[middle:], "--cpu-bind") == ["none"]


@pytest.mark.parametrize("script", ["prefill", "calibrate", "mixed", "scaling", "batch", "acceptance"])
def test_a_job_has_a_tmpdir_of_its_own_and_removes_it(script, call, tmp_path):
    (tmp_path / "tmp").mkdir()
    (folder,) = values(call(f"{script}.sh", TMPDIR=tmp_path / "tmp", **JOB)[1][0], "TMPDIR")
    assert folder.startswith(f"{tmp_path}/tmp/ringfill-7.") and not os.listdir(tmp_path / "tmp")


@pytest.mark.parametrize("script", ["prefill.sh", "mixed.sh", "batch.sh"])
def test_only_a_job_that_run_accepts_is_submitted(script, call, model, tmp_path):
    for name, ids in [("good", [1, 2]), ("bad", [1, 9999])]:
        (tmp_path / name).write_text(json.dumps({"id": 0, "ids": ids}))
    words = ["--account", "A", SCRIPTS / script, "--model", model, "--device", "cuda", "--batch"]

    done, calls = call("submit.sh", *words, "bad", RINGFILL=RINGFILL)
    assert (done.returncode, calls) == (2, []) and "the id 9999" in done.stderr

    done, (submission,) = call("submit.sh", *words, "good", RINGFILL=RINGFILL)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert submission[:-2] == ["sbatch", *map(str, words), "good"] and not list(tmp_path.glob("results*"))


def test_another_script_is_just_submitted(call):
    assert [words[0] for words in call("submit.sh", SCRIPTS / "acceptance.sh")[1]] == ["sbatch"]
    assert call("submit.sh", "--account=A")[0].returncode == 2
