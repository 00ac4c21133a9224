"""Caches, results and logits say where they came from, and whatever reuses them checks it."""

import ctypes
import ctypes.util
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from harness import command, environment, execute, only_message, prefill, refusal, report, write_ids
from launch.test_batch import write_batch
from model.checkpoints import build, edit_tensors

TINY = ["--model", "random:tiny"]
PROJECTIONS = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
LAYER = [f"{name}.weight" for name in ("input_layernorm", "post_attention_layernorm")]
LAYER += ["self_attn.q_norm.weight", "self_attn.k_norm.weight"]
LAYER += [f"{name}.{kind}" for name in PROJECTIONS for kind in ("weight", "bias")]
PARTS = ["model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"]
PARTS += [f"model.layers.{layer}.{name}" for layer in range(2) for name in LAYER]


def metadata(path):
    return safe_open(path, "np").metadata()


def hash_as_the_manual_says(model):
    xxh3 = ctypes.CDLL(ctypes.util.find_library("xxhash")).XXH3_64bits_withSeed
    xxh3.restype, xxh3.argtypes = ctypes.c_uint64, [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64]
    tensors = {name: tensor for path in model.glob("*.safetensors") for name, tensor in load_file(path).items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    total = 0
    for number, name in enumerate(PARTS):
        bits = tensors.get(name, torch.empty(0)).float().flatten().numpy().view(np.uint32)
        for first in range(0, len(bits), 16384):
            piece = bits[first : first + 16384]
            data = (piece if (piece & 0xFFFF).any() else (piece >> 16).astype(np.uint16)).tobytes()
            total += (2 * number + 1) * xxh3(data, len(data), first)
    return f"{total % 2**64:016x}"


@pytest.mark.parametrize(("case", "ranks"), [("qwen2", 1), ("qwen3", 3), ("mistral", 1), ("mixed-types", 2)])
def test_the_hash_of_the_weights_follows_the_manual(case, ranks, tmp_path):
    model = build(case, tmp_path)
    prefill(model, [1, 2], tmp_path, ranks=ranks)
    assert metadata(tmp_path / "logits.safetensors")["weights_hash"] == hash_as_the_manual_says(model)


@pytest.fixture
def ids(prompt, tmp_path):
    return ["--ids-file", write_ids(tmp_path / "ids", prompt(300))]


def test_one_changed_weight_is_another_model_and_a_wider_type_is_not(llama, ids, tmp_path):
    results = ["--results-out", tmp_path / "results", "--resume"]
    report("run", "--model", llama, *ids, "--kv-out", tmp_path / "kv", *results)
    report("calibrate", "--model", llama, *ids, "--keep", 1, "--out", tmp_path / "gate")
    uses = [["--kv-in", tmp_path / "kv"], results, ["--attention", "bsfa", "--calibration", tmp_path / "gate"]]

    model = shutil.copytree(llama, tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors.update({name: tensor.float() for name, tensor in tensors.items()}))
    for flags in uses:
        report("run", "--model", model, *ids, *flags)
    edit_tensors(model, lambda tensors: tensors["model.embed_tokens.weight"][100, 7].add_(1e-4))
    for flags in uses:
        assert "with other weights" in refusal("run", "--model", model, *ids, *flags)


def test_the_refusal_names_the_rope_scaling(ids, tmp_path):
    report("run", *TINY, *ids, "--kv-out", tmp_path / "kv", "--rope-scaling", "yarn:factor=4")
    assert "its --rope-scaling was yarn:factor=4" in refusal("run", *TINY, *ids, "--kv-in", tmp_path / "kv")


def test_the_method_of_a_cache_is_named_wherever_it_counts(ids, tmp_path):
    cache, results = tmp_path / "kv", tmp_path / "results"
    first = report("run", *TINY, *ids, "--attention", "window", "--kv-out", cache)
    window = first["attention"]
    second = prefill("random:tiny", [1, 2], tmp_path, "--kv-in", cache, "--kv-out", cache, "--results-out", results)[0]
    assert first["cached_attention"] is None
    for record in (second, json.loads(results.read_text()), metadata(tmp_path / "logits.safetensors")):
        assert (record["cached_attention"], record["attention"]) == (window, "dense")
    third = execute("run", *TINY, *ids, "--kv-in", cache, "--kv-out", cache)
    assert f"cached with  {window} then dense\n" in third.stdout
    assert metadata(cache)["attention"] == f"{window} then dense"


def test_resume_takes_no_cache_but_the_requests_own(tmp_path):
    caches, results = tmp_path / "caches", tmp_path / "results"
    requests = {name: [1, 2, 3] for name in ("sound", "empty", "damaged", "of-other-ids", "of-other-method")}
    job = ["run", *TINY, "--kv-out", caches, "--batch"]
    resume = [*job, write_batch(tmp_path / "b", requests), "--results-out", results, "--resume"]
    report(*resume)
    lines, saved = results.read_text(), (caches / "sound.safetensors").read_bytes()

    (caches / "empty.safetensors").write_bytes(b"")
    (caches / "damaged.safetensors").write_bytes(saved[:-2] + bytes([saved[-2] ^ 1]) + saved[-1:])
    report(*job, write_batch(tmp_path / "other", {"of-other-ids": [1, 2, 4]}))
    report(*job, write_batch(tmp_path / "other", {"of-other-method": [1, 2, 3]}), "--attention", "window")
    assert [request["resumed"] for request in report(*resume, ranks=2)["requests"]] == [True] + 4 * [False]
    assert all(request["resumed"] for request in report(*resume)["requests"])
    assert results.read_text() == lines


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))


def cut(path):
    os.truncate(path, 5000)


@pytest.mark.parametrize(
    ("job", "name", "change", "ranks"),
    [
        ("run", "model/model.safetensors", overwrite, 1),
        ("run", "model/model.safetensors", cut, 2),
        ("run --kv-in kv", "kv", cut, 1),
        ("calibrate", "model/model.safetensors", cut, 1),
    ],
)
def test_a_file_that_changes_under_a_job_is_named(job, name, change, ranks, llama, ids, tmp_path):
    """The job has mapped its files by the time that it opens the pipe."""
    model = shutil.copytree(llama, tmp_path / "model")
    report("run", "--model", model, *ids, "--kv-out", tmp_path / "kv")
    os.mkfifo(tmp_path / "pipe")
    words = command(*job.split(), "--model", model, "--ids-file", "pipe", ranks=ranks)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=tmp_path, env=environment(), text=True, **pipes) as process:
        with (tmp_path / "pipe").open("w") as pipe:
            change(tmp_path / name)
            pipe.write(ids[1].read_text())
        out, error = process.communicate(timeout=120)
    done = subprocess.CompletedProcess(words, process.returncode, out, error)
    assert f"{name} was changed while the job read it" in only_message(done, 1)
