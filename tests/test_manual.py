"""The manual's links and paths, and the commands of the README and of the walk-through.

The commands are read out of those pages, and lengths become 1K tokens. Slurm and the model hub have stand-ins, and the
scripts that build are tested elsewhere.
"""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from harness import BUILD, ROOT, environment

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = ["base", "kernels", "scheduler", "dist", "model", "runtime", "calib", "launch"]
SOURCE = [*LAYERS, ".ci", "cmake", "examples", "include", "tests"]
TOKENS = 1024
TESTED_ELSEWHERE = ["launch/build.sh", "launch/demo.sh", "tests/run.sh", "tests/gpu/check.sh", "bin/module"]

# Runs the job at once, on two ranks. Its log goes to standard error, since --parsable prints the job's number.
SBATCH = """#!/usr/bin/env bash
while [[ $1 == -* ]]; do shift; done
SLURM_JOB_ID=$$ SLURM_NTASKS=2 LAUNCHER="mpirun -np 2" bash "$@" >&2 && echo $$
"""

# `hf download NAME --include PATTERN...` takes those files of $CHECKPOINT, and puts them where the real one would.
HF = """
import argparse, os, pathlib, sys

if sys.argv[1] == "download":
    from huggingface_hub.constants import HF_HUB_CACHE

    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("--include", action="append")
    asked = parser.parse_args(sys.argv[2:])
    repository = pathlib.Path(HF_HUB_CACHE, "models--" + asked.name.replace("/", "--"))
    for folder in ("refs", "snapshots/0"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("0")
    for pattern in asked.include or ["*"]:
        for file in pathlib.Path(os.environ["CHECKPOINT"]).glob(pattern):
            (repository / "snapshots/0" / file.name).symlink_to(file)
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A checkpoint like Llama 3.1's, as transformers saves it, whose limit is what 128K becomes."""
    import transformers

    from model.tokenizer.chats import CHATS, publish

    folder = publish(tmp_path_factory.mktemp("models") / "small", *CHATS["llama3.1"])
    transformers.PreTrainedTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    transformers.set_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=2400, max_position_embeddings=TOKENS, eos_token_id=None, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def commands_of(text):
    blocks = re.findall(r"^ *```sh\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    commands = "".join(map(textwrap.dedent, blocks))
    return re.sub(r"keep=\d+", "keep=4", re.sub(r"\b\d+K\b", "1K", commands))


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def follow(commands, checkpoint, folder):
    """Runs them in a checkout that has been built, with texts longer than the limit, and gives all that they print."""
    for name in TESTED_ELSEWHERE:
        write_program(folder / name, "#!/bin/sh\n")
    write_program(folder / "bin/sbatch", SBATCH)
    write_program(folder / "bin/hf", f"#!{sys.executable}\n{HF}")
    (folder / "launch/slurm").symlink_to(ROOT / "launch/slurm")
    (folder / "build").symlink_to(BUILD)
    pages = sorted((ROOT / "docs").glob("*.md"))
    for number, name in enumerate(["a", "b", "c", "d", "book"]):
        (folder / f"{name}.txt").write_text("".join(page.read_text() for page in pages[number::5])[: 8 * TOKENS])

    local_mpi = f"source '{ROOT}/launch/local_mpi.sh'"
    settings = {"PATH": f"{folder}/bin:{BUILD}/bin:{os.environ['PATH']}", "HOME": folder, "CHECKPOINT": checkpoint}
    env = environment(**settings, LENGTH=TOKENS, MODEL="random:tiny")
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        env.pop(name, None)
    words = ["bash", "-euxo", "pipefail", "-c", f"{local_mpi}\n{commands}"]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(words, cwd=folder, env=env, errors="replace", timeout=1800, check=False, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("checkpoint", ["small", "smollm2"])
def test_the_readme(checkpoint, request, tmp_path):
    commands = commands_of((ROOT / "README.md").read_text())
    download = "hf download HuggingFaceTB/SmolLM2-135M-Instruct\n"  # as launch/demo.sh does
    log = follow(download + commands, request.getfixturevalue(checkpoint), tmp_path)
    assert len(re.findall(r"^\+ (mpirun .*)?ringfill ", log, re.MULTILINE)) == commands.count("ringfill ") > 0
    assert "perplexity" in log and "generated " in log


def test_the_walk_through(small, tmp_path):
    sections = (ROOT / "docs/getting-started.md").read_text().split("\n## ")
    (walk,) = (section for section in sections if section.startswith("From a download"))
    log = follow(commands_of(walk), small, tmp_path)
    assert "\nPASSED\n" in log and "generated    50 tokens" in log and "attention    tuned" in log


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """Its headings, as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchors_of(target).count(anchor) == 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_paths_resolve(page):
    links = re.findall(r"\]\((?!https://)([^)]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []
    paths = re.findall(rf"(?<![\w/.<-])(?:{'|'.join(map(re.escape, SOURCE))})/[\w/.-]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert {ROOT / page for page in listed} == set(PAGES[1:])


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in SOURCE for file in (ROOT / folder).rglob("*") if file.is_file()]
    texts = [file.read_text(errors="replace") for file in files if "__pycache__" not in file.parts]
    links = {link for text in texts for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert links and [link for link in links if not resolves(link, ROOT / "README.md")] == []
