"""A --results-out file that something else has changed: only a torn last line is ever removed."""

from pathlib import Path

import pytest

from harness import refusal, report

SAVED = Path(__file__).with_name("results-version-1.jsonl").read_bytes()


@pytest.fixture
def resume(tmp_path):
    """The job that wrote the saved file, without the file's name."""
    batch = tmp_path / "batch"
    batch.write_text('{"id": "a", "ids": [1, 2, 3]}\n{"id": "b", "ids": [4, 5]}')
    return [
        "run",
        "--model",
        "random:tiny",
        "--batch",
        batch,
        "--generate",
        2,
        "--logprobs",
        "--resume",
        "--results-out",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAVED.replace(b"\n", b"")[:-9], "end of file expected"),
        (SAVED.replace(b"1662.123623", b"NaN").replace(b"\n", b"\r"), "NaN"),
        (SAVED.decode().encode("utf-16-be"), "UTF-8"),
        (SAVED.replace(b"1662.123623", b'"n/a"'), "perplexity"),
        (SAVED.replace(b"437]", b"1e99]"), "not token ids"),
        (SAVED.replace(b"digest", b"hash"), "digest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_spoiled_file_is_refused_and_left_whole(content, cause, resume, tmp_path):
    results = tmp_path / "results"
    results.write_bytes(content)
    message = refusal(*resume, results)
    assert "line 1, is not a result" in message and cause in message
    assert results.read_bytes() == content


@pytest.mark.parametrize("tail", ['{"id": "b", "text": "白'.encode()[:-1], b'{"id": "b", "perplexity": nu', b"\0" * 99])
def test_what_a_crash_leaves_is_done_again(tail, resume, tmp_path):
    results = tmp_path / "results"
    results.write_bytes(SAVED.splitlines(keepends=True)[0] + tail)
    for resumed in ([True, False], [True, True]):
        assert [request["resumed"] for request in report(*resume, results)["requests"]] == resumed


def test_an_id_never_stands_twice(resume, tmp_path):
    results, again = tmp_path / "results", [word for word in resume if word != "--resume"]
    results.write_bytes(SAVED)
    assert "already holds a result for request a. Add --resume" in refusal(*again, results)
    assert results.read_bytes() == SAVED
    (tmp_path / "batch").write_text('{"id": "c", "ids": [1]}')
    report(*again, results)
    assert results.read_bytes().startswith(SAVED) and results.read_bytes().count(b"\n") == 3


def test_a_huge_line_is_refused_unread(resume, tmp_path):
    with (tmp_path / "results").open("w") as results:
        results.truncate(1 << 30)
    assert "line 1, is not a result of ringfill's: it is over 64 MiB" in refusal(*resume, results.name)
    assert (tmp_path / "results").stat().st_size == 1 << 30
