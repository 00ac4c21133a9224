"""pip builds the package with no MPI, and it works away from the checkout, from Python and from C."""

import os
import re
import subprocess
import sys

import pytest

from harness import ROOT

PROGRAM = """
import ringfill, torch
q, k, v = torch.randn(3, 1, 200, 2, 64)
expected = torch.nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
torch.testing.assert_close(ringfill.flash_attn_func(q, k, v, causal=True), expected.transpose(1, 2))
print(ringfill.__file__)
"""


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """Built without CUDA or optimisation, which take most of a real install's time."""
    pytest.importorskip("scikit_build_core")
    site = tmp_path_factory.mktemp("site")
    install = ["install", "--no-build-isolation", "--no-deps", "--no-index", "--target", site, ROOT / "launch/python"]
    settings = {"RINGFILL_CUDA": "OFF", "SKBUILD_CMAKE_BUILD_TYPE": "None"}
    output(sys.executable, "-m", "pip", *install, env=os.environ | settings)
    return site / "ringfill"


def test_the_installed_package_attends(package):
    settings = {name: value for name, value in os.environ.items() if name != "RINGFILL_ATTENTION_LIBRARY"}
    assert output(sys.executable, "-c", PROGRAM, cwd=package.parent, env=settings) == f"{package}/__init__.py\n"
    assert (package / "py.typed").exists()


def test_its_library_needs_only_the_compilers_own(package):
    needed = re.findall(r"NEEDED.*\[lib(.*?)\.so", output("readelf", "-d", package / "libringfill_attention.so"))
    assert "c" in needed and set(needed) <= {"c", "m", "pthread", "gomp", "omp"}


def test_the_manuals_c_example(package, tmp_path):
    section = (ROOT / "docs/apis.md").read_text().split("## Attention from C\n")[1]
    (tmp_path / "example.c").write_text(section.split("```c\n")[1].split("```")[0])
    flags = [f"-I{package}/include", f"-L{package}", f"-Wl,-rpath,{package}", "-lringfill_attention"]
    output("cc", "-std=c11", "-Wall", "-Werror", "example.c", *flags, cwd=tmp_path)
    assert output(tmp_path / "a.out") == "2 3\n"
