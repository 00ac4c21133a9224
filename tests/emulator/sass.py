"""Usage: sass.py FILE PATTERN HEAD-DIM

Reads machine code with cuobjdump. As a command, it prints what a tile costs in each attention kernel of FILE whose
mangled name matches PATTERN. Another project's kernels serve as well as ours.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

PRODUCT = r"HGMMA|HMMA"
WAIT = r"BAR\.(SYNC|RED)|SYNCS\.PHASECHK"  # for another warp, or for a copy
SIGNAL = r"SYNCS\.ARRIVE"
KEPT = rf"{PRODUCT}|{WAIT}|{SIGNAL}|LDGSTS|F2FP"  # the last two copy, and round the weights


@dataclass
class Function:
    registers: int
    local_bytes: int
    code: list[str]  # 16 bytes each
    predicated: list[bool]

    def count(self, pattern: str) -> int:
        return count(self.code, pattern)

    def successors(self, at: int) -> Iterator[int]:
        line = self.code[at]
        if line.startswith("BRA"):
            yield int(line.split()[-1], 16) // 16
        if (self.predicated[at] or not re.match(r"EXIT|BRA 0x|BPT", line)) and at + 1 < len(self.code):
            yield at + 1

    def spins(self, at: int) -> bool:
        """Whether the next instruction may branch straight back, as it does to try a wait again."""
        return any(at - 2 <= target <= at for target in self.successors(at + 1))


def count(lines: list[str], pattern: str) -> int:
    return sum(bool(re.match(pattern, line)) for line in lines)


def sections(library: str, option: str) -> Iterator[tuple[tuple[str, str], str]]:
    """What cuobjdump says of each function, by architecture and name. A lone cubin names no architecture."""
    listing = subprocess.run(["cuobjdump", option, library], check=True, stdout=subprocess.PIPE, text=True).stdout
    for image in listing.split("Fatbin elf code"):
        arch = "".join(re.findall(r"arch = (\w+)", image)[:1])
        parts = re.split(r"Function :? ?(\w+)", image)
        for name, text in zip(parts[1::2], parts[2::2], strict=True):
            yield (arch, name), text


def read_functions(library: str) -> dict[tuple[str, str], Function]:
    code = dict(sections(library, "--dump-sass"))
    functions = {}
    for key, text in sections(library, "--dump-resource-usage"):
        usage = {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", text)}
        instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([^;]+);", code[key])
        texts, predicated = [text.strip() for _, text in instructions], [bool(guard) for guard, _ in instructions]
        functions[key] = Function(usage["REG"], usage["STACK"] + usage["LOCAL"], texts, predicated)
    return functions


def shortest_path(function: Function, first: int, last: int, wanted: str, shunned: str = "$^") -> list[str]:
    """Forward from one instruction to another: of the paths with the most wanted ones, the shortest. So it leaves out
    what is seldom needed, such as the mask."""
    best: dict[int, tuple[int, int, int]] = {first: (0, 0, -1)}  # the wanted, negated; the length; where it came from
    for at in range(first, last):
        if at not in best or re.match(shunned, function.code[at]):
            continue
        gain = bool(re.match(wanted, function.code[at])) and not function.spins(at)
        step = (best[at][0] - gain, best[at][1] + 1, at)
        for after in function.successors(at):
            if at < after <= last:
                best[after] = min(best.get(after, step), step)
    path, at = [], last if last in best else -1
    while at >= 0:
        path.append(function.code[at])
        at = best[at][2]
    return path[::-1]


def tiles_in(path: list[str], dim: int) -> float:
    """How many times a warp does both products of 16 queries by 64 keys."""
    columns = sum(int(found[1]) for line in path if (found := re.match(r"HGMMA\.64x(\d+)x16", line)))
    return (columns + 8 * count(path, "HMMA")) / (8 * dim)


def main_loop(function: Function, dim: int) -> tuple[int, int]:
    """Of the innermost loops that take whole tiles, the one with the fewest instructions for each."""
    loops = []
    for at, line in enumerate(function.code):
        if line.startswith("BRA") and (first := next(function.successors(at))) < at:
            path = shortest_path(function, first, at, KEPT)
            if tiles_in(path, dim) >= 1 and count(path, r"MUFU\.EX2"):
                loops.append((len(path) / tiles_in(path, dim), first, at))
    inner = [loop for loop in loops if not any(loop[1] <= o[1] and o[2] <= loop[2] and o != loop for o in loops)]
    return min(inner)[1:]


def kept_path(function: Function, dim: int) -> list[str]:
    return shortest_path(function, *main_loop(function, dim), KEPT)


def dropped_path(function: Function, dim: int) -> list[str]:
    """Empty if the main loop cannot drop a tile."""
    return shortest_path(
        function, *main_loop(function, dim), f"{WAIT}|{SIGNAL}", r"MUFU\.EX2|LDSM\.16\.MT|HGMMA.*tnspB"
    )


def describe_cost(function: Function, dim: int) -> str:
    kept, dropped = kept_path(function, dim), dropped_path(function, dim)
    tiles = tiles_in(kept, dim)
    return "; ".join(
        f"{name} {len(path) / tiles:.0f} instructions, {count(path, WAIT) / tiles:g} waits"
        for name, path in (("kept", kept), ("dropped", dropped))
        if path
    )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    for (arch, name), kernel in read_functions(sys.argv[1]).items():
        if re.search(sys.argv[2], name) and kernel.count(PRODUCT):
            print(f"{arch} {name}\n    {describe_cost(kernel, int(sys.argv[3]))}")
