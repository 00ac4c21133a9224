"""Whole prefills through the Hopper kernel, on the emulator."""

import re

import pytest

from emulator.test_prefill import LENGTH, assert_within_twice_bf16, dense, emulate, gated, pytestmark
from harness import EMULATED, execute, refusal, run_unlike, write_ids

__all__ = ["dense", "gated", "pytestmark"]  # which pytest finds by name

HOPPER = ["--kernel", "hopper"]


@pytest.mark.parametrize("ranks", [1, 3])
def test_dense(llama, prompt, dense, ranks, tmp_path):
    result, *results = emulate(llama, prompt(LENGTH), tmp_path, *HOPPER, ranks=ranks, arch=90)
    assert result["kernel"] == "hopper"
    assert_within_twice_bf16(results, *dense)


def test_bsfa(llama, prompt, gated, tmp_path):
    flags, exact, in_bf16 = gated
    result, *results = emulate(llama, prompt(LENGTH), tmp_path, *flags, *HOPPER, ranks=2, arch=90)
    assert result["tiles"] == {"causal": exact.causal, "scored": exact.causal, "kept": exact.kept}
    assert_within_twice_bf16(results, (exact.logits, exact.logprobs), (in_bf16.logits, in_bf16.logprobs))


def test_an_h100_has_hopper_by_default(llama, prompt, tmp_path):
    assert emulate(llama, prompt(10), tmp_path, arch=90)[0]["kernel"] == "hopper"


def test_a_job_says_that_hopper_is_wrong_and_uses_mma(llama, prompt, dense, tmp_path):
    result, *results = emulate(llama, prompt(LENGTH), tmp_path, arch=90, fault="wgmma")
    assert result["kernel"] == "mma"
    assert_within_twice_bf16(results, *dense)

    # Only the second rank's GPU is faulty.
    job = [EMULATED, "run", "--model", llama, "--ids-file", write_ids(tmp_path / "ids.json", prompt(200))]
    h100 = ["env", "RINGFILL_EMULATOR_ARCH=90"]
    done = run_unlike([*h100, *job], [*h100, "RINGFILL_EMULATOR_FAULT=wgmma", *job], program=EMULATED)
    assert done.returncode == 0
    assert re.search("rank 1 .* hopper kernel .* is off by .* uses the slower mma kernel", done.stderr)


def test_a_protocol_fault_ends_the_job_with_an_error(llama, prompt, tmp_path):
    """The arrival is lost in the prefill itself, after the checks that a job starts with."""
    job = ["run", "--model", llama, "--ids-file", write_ids(tmp_path / "ids.json", prompt(LENGTH))]
    env = {"RINGFILL_EMULATOR_ARCH": 90, "RINGFILL_EMULATOR_FAULT": "arrival"}
    for first in range(8000, 16000, 1000):
        env["RINGFILL_EMULATOR_FAULT_FROM"] = first
        if execute(*job, "--truncate", 10, program=EMULATED, env=env).returncode == 0:
            break
    else:
        pytest.fail("even a job of ten tokens loses an arrival")
    done = execute(*job, program=EMULATED, env=env)
    assert done.returncode == 1
    assert "waited seconds at a barrier. Try --kernel mma" in done.stderr


def test_another_gpu_refuses(llama, prompt, tmp_path):
    job = ["run", "--model", llama, "--ids-file", write_ids(tmp_path / "ids.json", prompt(10)), *HOPPER]
    assert "needs compute capability 9.0" in refusal(*job, ranks=2, program=EMULATED)
