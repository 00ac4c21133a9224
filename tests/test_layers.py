"""A folder includes headers only from itself and from the folders below it, and no folders include each other."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

from harness import ROOT

LAYERS = ["include", "base", "kernels", "scheduler", "dist", "model", "runtime", "calib", "launch"]
SUFFIXES = {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def headers_of(source: Path, root: Path) -> list[Path]:
    """The project's files that the source includes, found as the compiler finds them, however they are spelled."""
    headers = []
    for name in INCLUDE.findall(source.read_text()):
        places = [folder / name for folder in (source.parent, root, root / "include")]
        headers += [place.resolve().relative_to(root) for place in places if place.is_file()][:1]
    return headers


def sources_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.suffix in SUFFIXES]


def upward_includes(layer: str, root: Path) -> list[str]:
    sources = sources_in(root / layer)
    assert sources, f"{layer}/ holds no code"
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    return [
        f"{source.relative_to(root)} includes {header}"
        for source in sources
        for header in headers_of(source, root)
        if header.parts[0] not in allowed
    ]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_includes_only_from_below(layer):
    assert upward_includes(layer, ROOT) == []


def order_of_folders(root: Path) -> list[Path]:
    """Every folder, nested ones too, after all that it includes. A cycle of any length raises CycleError."""
    folders = TopologicalSorter()
    for source in (source for layer in LAYERS for source in sources_in(root / layer)):
        own = source.parent.relative_to(root)
        folders.add(own, *{header.parent for header in headers_of(source, root)} - {own})
    return list(folders.static_order())


def test_no_folders_include_each_other():
    order = order_of_folders(ROOT)
    assert order.index(Path("model/checkpoint")) < order.index(Path("model/sparse")) < order.index(Path("model"))


def test_a_cycle_through_nested_folders_is_found(tmp_path):
    ring = ["model/a.h", "model/sparse/b.h", "model/checkpoint/c.h"]
    for name, included in zip(ring, [*ring[1:], ring[0]], strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f'#include "{included}"\n')
    with pytest.raises(CycleError):
        order_of_folders(tmp_path.resolve())


@pytest.mark.parametrize("command", ["run.c", "calibrate.c"])
def test_a_main_command_uses_the_public_header_alone(command):
    headers = headers_of(ROOT / "launch/cli" / command, ROOT)
    assert headers
    assert [h for h in headers if h != Path("include/ringfill.h") and h.parent != Path("launch/cli")] == []


@pytest.mark.parametrize("spelling", ['"dist/ring.h"', "<dist/ring.h>", '"../dist/ring.h"'])
def test_an_upward_include_is_found(tmp_path, spelling):
    for name, text in {"dist/ring.h": "", "base/file.c": f"#include <stdio.h>\n# include {spelling}\n"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert upward_includes("base", tmp_path.resolve()) == ["base/file.c includes dist/ring.h"]
