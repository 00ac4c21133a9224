"""A file that is not text is called what it is, whichever flag names it."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from harness import refusal

TEXT = b"1 2 3\n"


def archive(kind):
    data = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(data, "w") as file:
            file.writestr("a.txt", TEXT)
    elif kind == "npy":
        np.save(data, [1, 2, 3])
    else:
        with tarfile.open(fileobj=data, mode="w", format=kind) as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    return data.getvalue()


FILES = {
    "gzip": gzip.compress(TEXT),
    "bzip2": bz2.compress(TEXT),
    "xz": lzma.compress(TEXT),
    "ZIP": archive("zip"),
    "tar": archive(tarfile.PAX_FORMAT),
    "tar archive": archive(tarfile.GNU_FORMAT),
    "NumPy": archive("npy"),
    "safetensors": safetensors.numpy.save({"a": np.zeros(1)}),
    "PDF": b"%PDF-1.4\n1 0 obj << /Type /Catalog >> endobj\n%%EOF\n",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "binary": bytes(range(256)),
}


@pytest.mark.parametrize("kind", FILES)
def test_no_encoding_makes_it_text(kind, tmp_path):
    (tmp_path / "in").write_bytes(FILES[kind])
    message = refusal("tokenize", "--model", "random:tiny", "--ids-file", tmp_path / "in", "--encoding", "latin1")
    assert kind in message.removeprefix(f"ringfill: {tmp_path}")


@pytest.mark.parametrize("flag", ["--prompt-file", "--batch"])
@pytest.mark.parametrize("command", ["run", "calibrate"])
def test_the_cure_is_not_an_encoding(command, flag, tmp_path):
    (tmp_path / "in").write_bytes(FILES["gzip"])
    message = refusal(command, "--model", "random:tiny", flag, tmp_path / "in")
    assert "gunzip" in message and "--encoding" not in message
