"""CI's list of skips, on reports that CTest and pytest really write."""

import subprocess
import sys

import pytest

from harness import BUILD, ROOT

CMOCKA = """
#include "tests/unit.h"
static void large(void **state) { print_message("Set RINGFILL_LARGE_TESTS=1 to run this test.\\n"); skip(); }
static void silent(void **state) { skip(); }
int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(large), cmocka_unit_test(silent)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
"""
CTEST = r"""
add_test(cases ./cases)
add_test(own_line echo "[  SKIPPED ] this processor cannot run the avx512 kernel.")
add_test(test_cuda_kernels sh -c "echo Skipped, since there is no driver.; exit 77")
add_test(whole sh -c "echo no CuTe; exit 77")
set_tests_properties(test_cuda_kernels whole PROPERTIES SKIP_RETURN_CODE 77)
"""


def judge(*reports):
    words = [sys.executable, ROOT / ".ci/skips.py", ROOT / ".ci/allowed-skips.txt", *reports]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout.splitlines()


@pytest.mark.skipif((BUILD / "prefix/libraries").exists(), reason="cmocka is not the system's")
def test_c_tests_that_skip_whole_or_in_part(tmp_path):
    subprocess.run(["cc", f"-I{ROOT}", f"-I{ROOT}/include", "-xc", "-", "-lcmocka", "-o", tmp_path / "cases"],
                   input=CMOCKA, text=True, check=True)  # fmt: skip
    (tmp_path / "CTestTestfile.cmake").write_text(CTEST)
    subprocess.run(["ctest", "--output-junit", "c.xml"], cwd=tmp_path, check=True)
    assert judge(tmp_path / "c.xml") == (
        1,
        [
            "skipped, no GPU: 1",
            "skipped, the processor lacks it: 1",
            "skipped, too large for a CPU: 1",
            "skipped, NOT ALLOWED: 2",
            "    cases.silent: no reason is given",
            "    whole: no CuTe",
        ],
    )


@pytest.mark.parametrize(
    "reason, status, heading",
    [("cannot download gpt2: 403", 0, "a model cannot be downloaded"), ("gnuplot is not installed", 1, "NOT ALLOWED")],
)
def test_a_python_test_that_skips(tmp_path, reason, status, heading):
    (tmp_path / "test_a.py").write_text(f"import pytest\ndef test_b(): pytest.skip({reason!r})\ndef test_c(): pass")
    subprocess.run([sys.executable, "-m", "pytest", "--junit-xml", "python.xml"], cwd=tmp_path, check=True)
    assert judge(tmp_path / "python.xml") == (status, [f"skipped, {heading}: 1", f"    test_a.test_b: {reason}"])


def test_a_stage_that_left_no_report_fails(tmp_path):
    assert judge(tmp_path / "absent.xml")[0] == 1
