"""The limits of docs/running.md, under a cap on memory and processor time."""

import resource
import subprocess

import pytest

from harness import ROOT, command, environment, only_message

TINY = ["--model", "random:tiny"]
STUDY = (ROOT / "tests/study/version-1.csv").read_text()


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    words, settings = command(*arguments), environment(OMP_NUM_THREADS=1)
    return subprocess.run(words, env=settings, preexec_fn=cap, input="", capture_output=True, text=True, check=False)


@pytest.mark.parametrize("words", [["tokenize", *TINY, "--prompt-file"], ["run", *TINY, "--batch"], ["report"]])
def test_a_file_of_1_gib_is_refused_unread(words, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(1 << 30)
    assert "1 GiB or more" in only_message(capped(*words, tmp_path / "large"), 2)


@pytest.mark.parametrize("flag", ["--ids-file", "--batch"])
def test_deep_nesting_is_refused(flag, tmp_path):
    (tmp_path / "deep").write_text("[" * 1_000_000)
    assert "maximum parsing depth" in only_message(capped("run", *TINY, flag, tmp_path / "deep"), 2)


def test_json_output_takes_no_more_memory_than_the_ids(tmp_path):
    (tmp_path / "ids").write_text("7 " * 15_000_000)
    done = capped("tokenize", *TINY, "--ids-file", tmp_path / "ids", "--json")
    assert done.stdout.endswith("[" + "7, " * 14_999_999 + "7]}\n"), done.stderr


def test_want_of_memory_is_not_called_bad_json(tmp_path):
    (tmp_path / "ids").write_text("[" + "7," * 20_000_000 + "7]")
    assert "out of host memory" in only_message(capped("tokenize", *TINY, "--ids-file", tmp_path / "ids"), 1)


def test_a_spreadsheet_s_empty_rows_take_no_memory(tmp_path):
    (tmp_path / "study.csv").write_text(STUDY + ",,\r\n" * 2**20)
    done = capped("report", tmp_path / "study.csv", "--format", "none")
    assert done.stdout.count("dealt") == STUDY.count("dealt"), done.stderr


def test_a_table_that_is_too_wide(tmp_path):
    (tmp_path / "study.csv").write_text("," * 2**20 + STUDY)
    assert "more than" in only_message(capped("report", tmp_path / "study.csv"), 2)
