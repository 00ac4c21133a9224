"""The scripts of tests/peers run against this build, on sizes too small to time. Each checks both sides' results."""

import json
import subprocess
import sys

import pytest

from harness import RINGFILL, ROOT, environment


def compare(script, *flags):
    command = [sys.executable, ROOT / "tests/peers" / script, "--ringfill", RINGFILL, "--rounds", 1, "--json", *flags]
    done = subprocess.run(list(map(str, command)), env=environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_attention_meets_pytorch_on_each_shape():
    results = compare("attention.py", "--length", 300, "--kept", 0.8, "--repeats", 1)["results"]
    cases = [(result["heads"], result["head_dim"], result["mode"]) for result in results]
    assert cases == [(9, 64, "dense"), (9, 64, "gate"), (8, 128, "dense"), (8, 128, "gate")]
    for result in results:
        peer = result["peers"]["sdpa"]
        assert peer["ratio"] == pytest.approx(peer["seconds"] / result["seconds"])


def test_a_prefill_meets_transformers(llama):
    report = compare("prefill.py", "--model", llama, "--tokens", 300, "--peers", "transformers")
    ours, theirs = (report["seconds"][name] for name in ("ringfill", "transformers"))
    ratio = pytest.approx(theirs[0] / ours[0])
    assert report["ratios"] == [{"of": "ringfill", "over": "transformers", "ratio": ratio, "range": [ratio, ratio]}]
