"""Batch files as users save them: the same requests, or one message with the line and the cause."""

import json

import pytest
from safetensors.numpy import load_file

from harness import execute, refusal, relative_error, report
from model.checkpoints import build, edit_config
from model.tokenizer.chats import PLAIN_CHATML

TINY = ["--model", "random:tiny"]
GOOD = '{"id": "a", "ids": [5, 70]}\n'
CLEAN = GOOD + '{"id": 7, "ids": [300], "generate": 2}\n'


def write(path, content):
    if isinstance(content, list):
        content = "".join(json.dumps(line) + "\n" for line in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return report("run", *TINY, "--batch", write(tmp_path_factory.mktemp("batch") / "b", CLEAN))["requests"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A checkpoint with a limit of 200 tokens, whose tokenizer has a token for each ASCII character, and a template."""
    folder = build("tied", tmp_path_factory.mktemp("model"))
    edit_config(folder, {"max_position_embeddings": 200})
    vocabulary = {chr(i): i for i in range(128)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}))
    (folder / "chat_template.jinja").write_text(PLAIN_CHATML)
    return folder


def test_a_clean_file(clean):
    assert [(r["id"], r["tokens"], len(r["generated_ids"])) for r in clean] == [("a", 2, 0), ("7", 1, 2)]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n \t\r\n").rstrip(),
        "\n" + CLEAN.replace("\n{", "\n\ufeff{") + "\n\n",
        CLEAN.replace("\n", "\r"),
        CLEAN.replace('"ids"', '"prompt": null, "question": null, "chat": null, "ids"'),
        CLEAN.replace('7, "', '7.0, "').replace("300", "3e2").replace(": 2}", ": 2.0}"),
        CLEAN.replace("}", ', "hash": 123456789012345678901234567890}'),
    ],
)
def test_other_ways_to_save_it(content, clean):
    assert report("run", *TINY, "--batch", "-", stdin=content)["requests"] == clean


def test_ids_are_kept_as_text(tmp_path):
    ids = [2**63 - 1, -3, "007", '../é 白\n"\\', "x" * 255]
    batch = write(tmp_path / "b", [{"id": name, "ids": [1]} for name in ids])
    assert [request["id"] for request in report("run", *TINY, "--batch", batch)["requests"]] == [str(i) for i in ids]


def test_flags_are_defaults(model, tmp_path):
    def turn(text):
        return f"<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"

    cases = [
        ({"prompt": "Text"}, turn("Text\n\nWhy?"), 1),
        ({"answer": "So"}, turn("Why?"), 1),
        ({"ids": [65, 66], "question": "How?", "generate": 0}, turn("AB\n\nHow?"), 0),
        ({"prompt": "a\0b", "chat": False}, "a\0b\n\nWhy?", 1),
        ({"prompt": "Text", "chat": False, "question": ""}, "Text", 1),
    ]
    given = write(tmp_path / "given", [{"id": i, **line} for i, (line, _, _) in enumerate(cases)])
    spelled = write(tmp_path / "spelled", [{"id": i, "ids": list(case[1].encode())} for i, case in enumerate(cases)])
    run = ["run", "--model", model, "--logits-out", tmp_path / "logits", "--batch"]
    requests = report(*run, given, "--chat", "--question", "Why?", "--generate", 1)["requests"]
    assert [(r["tokens"], len(r["generated_ids"])) for r in requests] == [(len(text), n) for _, text, n in cases]
    logits = load_file(tmp_path / "logits")
    report(*run, spelled)
    assert all(relative_error(logits[name], row) < 1e-5 for name, row in load_file(tmp_path / "logits").items())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"id": "a", "ids": [1]}', "'a' is also that of line 1"),
        (b'{"ids": [1]}', 'no "id"'),
        (b'{"id": 1.5, "ids": [1]}', "whole number"),
        (b'{"id": 12345678901234567890123, "ids": [1]}', "in quotes"),
        (b'{"id": "", "ids": [1]}', "0 bytes"),
        (b'{"id": "' + b"x" * 256 + b'", "ids": [1]}', "256 bytes"),
        (b'{"id": "b\\u0000", "ids": [1]}', "NUL"),
        (b'{"id": "b", "text": "x"}', 'no "prompt", "ids" or "question"'),
        (b'{"id": "b", "prompt": "x", "ids": [1]}', "both"),
        (b'{"id": "b", "prompt": "x", "prompt": "y"}', "duplicate"),
        (b'{"id": "b", "prompt": ["x"]}', "must be a string"),
        (b'{"id": "b", "prompt": ""}', "is empty"),
        (b'{"id": "b", "ids": []}', "is empty"),
        (b'{"id": "b", "prompt": "", "question": "Why?"}', "is empty"),
        (b'{"id": "b", "ids": [], "question": "Why?"}', "is empty"),
        (b'{"id": "b", "prompt": null, "question": "Why?"}', '"prompt" gives no document'),
        (b'{"id": "b", "prompt_file": "a.txt", "question": "Why?"}', '"prompt_file" gives no document'),
        (b'{"id": "b", "Text": "x", "question": "Why?"}', '"Text" gives no document'),
        (b'{"id": "b", "ids": "1 2"}', "must be an array"),
        (b'{"id": "b", "ids": [1, -2]}', "item 2"),
        (b'{"id": "b", "ids": [1, 515]}', "the id 515"),
        (b'{"id": "b", "ids": [1], "chat": "true"}', "true or false"),
        (b'{"id": "b", "ids": [1], "generate": -1}', "from 0"),
        (b'{"id": "b", "ids": [1], "generate": 1e18}', "from 0"),
        (b'{"id": "b", "ids": [1], "generate": 201}', "201 to generate"),
        (b'{"id": "b", "prompt": "' + b"x" * 201 + b'"}', "has 201 tokens, but this model's limit is 200"),
        (b'{"id": "b", "prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"id": "b", "ids": [1]},', "not valid JSON"),
        (b'[{"id": "b", "ids": [1]}]', "not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line(line, words, model, tmp_path):
    batch = write(tmp_path / "b.jsonl", GOOD.encode() + b"\n" + line)
    message = refusal("run", "--model", model, "--batch", batch)
    assert f"{batch}, line 3: " in message and words in message


def test_bad_files_are_refused_once_and_before_any_work(tmp_path):
    run = ["run", *TINY, "--results-out", tmp_path / "results", "--batch"]
    message = refusal(*run, write(tmp_path / "b", f"{GOOD}{{\n{CLEAN}1\n"), ranks=2)
    assert "line 2: " in message and "lines 3, 5." in message and not (tmp_path / "results").exists()
    assert "holds no request" in refusal(*run, write(tmp_path / "b", "\ufeff\r\n"))
    assert "UTF-16" in refusal(*run, write(tmp_path / "b", CLEAN.encode("utf-16")))


def test_notes_do_not_flood(tmp_path):
    lines = [{"id": i, "ids": [1] * (i + 1), "label": 1, "Question": "x"} for i in range(40)]
    done = execute("run", *TINY, "--batch", write(tmp_path / "b", lines), "--truncate", 10)
    ignored, cut = (line for line in done.stderr.splitlines() if line.startswith("ringfill: "))
    assert done.returncode == 0 and 'ignored: "label", "Question".' in ignored
    assert "30 of the 40 documents" in cut and "from 40 tokens to 10" in cut


def test_a_repeated_id_at_the_end_of_a_long_file(model, tmp_path):
    batch = write(tmp_path / "b", [{"id": i % 99_999, "prompt": "x"} for i in range(100_000)])
    assert "line 100000: the id '0' is also that of line 1." in refusal("run", "--model", model, "--batch", batch)


def test_calibrate_takes_several_files_whose_ids_are_alike(tmp_path):
    batch = write(tmp_path / "b", [{"id": i, "ids": [i] * (200 + i)} for i in range(2)])
    result = report("calibrate", *TINY, "--batch", batch, "--batch", batch, "--keep", 1)
    assert (result["samples"], result["length"]) == (4, 201)
