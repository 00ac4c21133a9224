"""The oldest CMake that the build promises, and the last that refuses 90a, configure it with Hopper's code."""

import subprocess
import sys

import pytest

from harness import EMULATED, ROOT
from install.installing import setting


@pytest.mark.skipif(not EMULATED.exists(), reason="ringfill-emulated needs the CUDA toolkit")
@pytest.mark.parametrize("release", ["3.22", "3.24"])
def test_it_configures(release, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path, f"cmake=={release}.*"]
    subprocess.run(pip, check=True)
    found = ["CMAKE_CUDA_COMPILER", "MPI_C_COMPILER", "nccl_INCLUDE_DIR", "nccl_LIBRARY", "dnnl_INCLUDE_DIR"]
    flags = [f"-D{name}={setting(name)}" for name in found]
    cmake = [tmp_path / "cmake/data/bin/cmake", "-S", ROOT, "-B", tmp_path / "build", "-DRINGFILL_TESTS=OFF", *flags]
    done = subprocess.run(cmake, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "code=[sm_90a]" in (tmp_path / "build/compile_commands.json").read_text()
