"""What a job writes costs no file that it reads, and what it prints is checked and gives a terminal no orders."""

import json
import os
import pty
import shutil
import signal
import subprocess

import pytest
from safetensors import safe_open

from harness import command, environment, execute, only_message, refusal, report, write_ids
from launch.test_batch import write_batch
from model.checkpoints import build, edit_tensors

TINY = ["--model", "random:tiny"]


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """A checkpoint with a token for each ASCII character, and whose other tokens would clear a terminal."""
    folder = build("tied", tmp_path_factory.mktemp("model"))
    vocabulary = {chr(i) if i < 128 else f"\x1b[2J{i}": i for i in range(515)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}))
    return folder


@pytest.fixture
def ids(prompt, tmp_path):
    return ["--ids-file", write_ids(tmp_path / "ids", prompt(200))]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def redirected(*arguments, ranks=1, **streams):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    done = subprocess.run(command(*arguments, ranks=ranks), env=environment(), text=True, check=False, **streams)
    done.stdout = done.stdout or ""
    return done


@pytest.mark.parametrize(
    ("job", "name"),
    [
        ("run --logits-out", "model.safetensors"),
        ("run --kv-out", "config.json"),
        ("run --trace-out", "tokenizer.json"),
        ("run --results-out", "model.safetensors.index.json"),
        ("calibrate --out", "model.safetensors"),
        ("calibrate --trace-out", "generation_config.json"),
        ("eval perplexity --attention window --csv", "config.json"),
        ("eval perplexity --attention window --map 0,0 --map-out", "model.safetensors"),
        ("bench prefill --length 128 --trace-out", "model.safetensors"),
    ],
)
def test_no_output_replaces_a_file_of_the_model(job, name, speaker, ids, tmp_path):
    model = shutil.copytree(speaker, tmp_path / "model")
    (tmp_path / "link").symlink_to(model / name)
    before = contents(model)
    assert "--model both name" in refusal(*job.split(), tmp_path / "link", "--model", model, *ids)
    assert contents(model) == before


def test_no_cache_of_a_batch_replaces_another_file(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    job = ["run", "--model", model, "--batch", write_batch(tmp_path / "b", {"a": [1], "model": [2]}), "--kv-out"]
    assert "request model and --model both name" in refusal(*job, model, ranks=2)
    assert "request a both name" in refusal(*job, tmp_path, "--logits-out", tmp_path / "a.safetensors")
    assert (model / "model.safetensors").read_bytes() == (llama / "model.safetensors").read_bytes()


def test_no_output_replaces_the_stored_calibration(ids):
    stored = report("calibrate", *TINY, *ids, "--keep", 1)["path"]
    assert "calibration both name" in refusal("run", *TINY, *ids, "--attention", "bsfa", "--logits-out", stored)


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_output_replaces_standard_input(ranks, ids):
    """mpirun hands it over through a pipe."""
    before = ids[1].read_bytes()
    with ids[1].open() as text:
        done = redirected("run", *TINY, "--ids-file", "-", "--kv-out", ids[1], stdin=text, ranks=ranks)
    assert "both name" in only_message(done, 2) and ids[1].read_bytes() == before


def test_no_output_replaces_standard_output(ids, tmp_path):
    with (tmp_path / "out").open("w") as out:
        done = redirected("run", *TINY, *ids, "--results-out", out.name, stdout=out)
    assert "standard output goes" in only_message(done, 2)


def test_a_cache_goes_through_a_link_and_stays_private(ids, tmp_path):
    link, cache = tmp_path / "link", tmp_path / "kv"
    link.symlink_to("kv")
    report("run", *TINY, *ids, "--kv-out", link)
    cache.chmod(0o600)
    report("run", *TINY, *ids, "--kv-out", link, ranks=2)
    assert link.is_symlink() and cache.stat().st_mode & 0o777 == 0o600


def test_a_cache_that_fp16_cannot_hold_is_not_saved(ids, tmp_path):
    """The CPU computes in float32, so the result is finite."""
    model = build("mistral", tmp_path)
    edit_tensors(model, lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"].mul_(60000))
    done = execute("run", "--model", model, *ids, "--kv-out", tmp_path / "kv", ranks=2)
    assert "not finite in fp16" in only_message(done, 1) and not list(tmp_path.glob("kv*"))


@pytest.mark.parametrize("job", ["--help", "run --help", "tokenize --ids-file -", "run --ids-file - --json"])
def test_a_full_standard_output_is_a_failure(job):
    """The ids are more than one buffer of it."""
    with open("/dev/full", "w") as full:
        words = job.split() + (TINY if "--ids-file" in job else [])
        done = redirected(*words, stdout=full, stdin=None, input="111 " * 3000)
    assert "standard output: No space left on device" in only_message(done, 1)


def test_a_reader_that_leaves_costs_no_cache(speaker, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    job = ["run", "--model", speaker, "--prompt", "Text", "--generate", 20, "--kv-out", tmp_path / "kv"]
    done = redirected(*job, stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, "")
    assert safe_open(tmp_path / "kv", "np").get_tensor("ids").tolist() == list(b"Text")
    assert os.listdir(tmp_path) == ["kv"]


def test_a_closed_standard_output_spoils_no_file(speaker, tmp_path):
    job = command("run", "--model", speaker, "--prompt", "Text", "--generate", 5, "--results-out", tmp_path / "r")
    done = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *job], env=environment(), capture_output=True, check=False)
    assert done.returncode == 1 and json.loads((tmp_path / "r").read_text())["tokens"] == 4


def test_an_id_gives_the_terminal_no_orders(tmp_path):
    name = "a\x9b\u202e\x7fé"
    job = ["run", *TINY, "--batch", write_batch(tmp_path / "b", {name: [1]}), "--results-out", tmp_path / "r"]
    assert '"a???é"' in execute(*job).stdout
    assert "request a???é." in refusal(*job)
    printed = execute(*job, "--resume", "--json").stdout
    assert printed.rstrip().isprintable() and json.loads(printed)["requests"][0]["id"] == name


def test_an_answer_is_changed_only_for_a_terminal(speaker):
    job = ["run", "--model", speaker, "--prompt", "Text", "--generate", 20]
    assert "\x1b[2J" in execute(*job).stdout
    screen, terminal = pty.openpty()
    assert redirected(*job, stdout=terminal).returncode == 0
    shown = os.read(screen, 4096)
    os.close(terminal)
    os.close(screen)
    assert b"?[2J" in shown and b"\x1b" not in shown


def test_a_dry_run_checks_and_writes_nothing(ids, tmp_path):
    job = ["run", *TINY, *ids, "--dry-run", "--device", "cuda", "--results-out", tmp_path / "r", "--kv-out"]
    assert report(*job, tmp_path / "kv") == {"schema": 1, "requests": 1, "tokens": 200}
    assert "both name" in refusal(*job, ids[1])
    assert os.listdir(tmp_path) == ["ids"]
