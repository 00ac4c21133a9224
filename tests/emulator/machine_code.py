"""Usage: machine_code.py LIBRARY

Prints what a tile costs in each attention kernel of the library. Fails unless each of its architectures has them all,
with the instructions that they were written for and no local memory. machine_code.sh runs it with cuobjdump on PATH.
"""

import re
import sys
from collections.abc import Iterator
from itertools import product

from sass import Function, count, describe_cost, dropped_path, kept_path, read_functions

TYPES = {"13__nv_bfloat16": "bf16", "6__half": "fp16"}

# Each kernel's architectures and template numbers: the head dim, and the slabs of an mma warp or whether
# hopper has its gate.
SHAPES = [
    ("mma", "sm_80", (64, 2)),
    ("mma", "sm_80", (128, 1)),
    ("mma", "sm_86", (64, 2)),
    ("mma", "sm_86", (128, 1)),
    ("mma", "sm_90a", (64, 2)),
    ("mma", "sm_90a", (128, 2)),
    ("hopper", "sm_90a", (64, 0)),
    ("hopper", "sm_90a", (64, 1)),
    ("hopper", "sm_90a", (128, 0)),
    ("hopper", "sm_90a", (128, 1)),
]


def lacking(function: Function, wanted: dict[str, str]) -> Iterator[str]:
    yield from (f"has no {name}" for name, pattern in wanted.items() if not function.count(pattern))


def spelled(path: list[str], marks: dict[str, str]) -> str:
    """The order of some instructions, a letter each."""
    return "".join(mark for line in path for pattern, mark in marks.items() if re.match(pattern, line))


def mma_faults(function: Function, dtype: str, dim: int, slabs: int) -> Iterator[str]:
    wanted = {
        "mma.sync": r"HMMA\.16816\.F32" + (r"\.BF16 " if dtype == "bf16" else " "),
        "ldmatrix": r"LDSM\.16\.M88\.4",
        "ldmatrix.trans": r"LDSM\.16\.MT88\.4",
        "cp.async of 16 bytes": r"LDGSTS\.E\.BYPASS\S*\.128",
        "vote in a barrier": r"BAR\.RED\.OR",
        "ex2": r"MUFU\.EX2",
    }
    yield from lacking(function, wanted)

    # Where an SM has one block, a warp's own products must run beside most of its 32 exponentials.
    order = spelled(kept_path(function, dim), {"HMMA": "p", r"MUFU\.EX2": "e"})
    if (dim, slabs) == (128, 1) and order[order.index("p", 64) : order.rindex("p")].count("e") < 24:
        yield "does not overlap its softmax with its products"


def until_the_wait(function: Function, start: int) -> Iterator[str]:
    """The instructions on any path from this wgmma to a wait that covers it. The last of a group signals gsb0."""
    seen, ahead = set(), [(start, -1)]  # each with the number of later groups, or -1 while its own is open
    while ahead:
        at, later = ahead.pop()
        if (at, later) in seen:
            continue
        seen.add((at, later))
        line = function.code[at]
        if (wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", line)) and later >= int(wait[1], 16):
            continue
        if not line.startswith("HGMMA"):
            yield line
        elif "gsb0" in line:
            later = min(later + 1, 2)
        ahead += [(after, later) for after in function.successors(at)]


def written(line: str) -> set[int]:
    target = re.match(r"(?!ISETP|FSETP|BAR|WARPSYNC)(\S+) (?:U?P\w+, )?R(\d+)", line)
    if not target:
        return set()
    width = 4 if re.search(r"\.128|LDSM", target[1]) else 2 if re.search(r"\.64|WIDE|CS2R", target[1]) else 1
    return set(range(int(target[2]), int(target[2]) + width))


def named(line: str) -> set[int]:
    """A wide operand starts at a multiple of its width, as the sums do, so its first register is enough."""
    return {int(number) for number in re.findall(r"\bR(\d+)", line)}


def spoils_a_product(function: Function) -> bool:
    """Some releases of ptxas touch the sums of a wgmma that is still in flight, or reuse the registers of its A."""
    for at, line in enumerate(function.code):
        if operands := re.match(r"HGMMA\.64x(\d+)x16\S* R(\d+), R(\d+)", line):
            columns, first_sum, first_a = map(int, operands.groups())
            sums, a = set(range(first_sum, first_sum + columns // 2)), set(range(first_a, first_a + 4))
            if any(named(later) & sums or written(later) & a for later in until_the_wait(function, at)):
                return True
    return False


def hopper_faults(function: Function, dtype: str, dim: int, gated: int) -> Iterator[str]:
    keys = 64 if gated else 128
    operands = r"x16\.F32" + (r"\.BF16" if dtype == "bf16" else "") + r" R\d+, R\d+, gdesc\[\w+\]"
    scores, values = rf"HGMMA\.64x{keys}{operands},", rf"HGMMA\.64x{dim}{operands}\.tnspB"
    wanted = {
        "wgmma for the scores": scores,
        "wgmma for the values": values,
        "TMA": r"UTMALDG\.4D",
        "mbarrier wait": r"SYNCS\.PHASECHK",
        "trap to end a wait": r"BPT\.TRAP",
        "setmaxnreg.inc to 224": r"USETMAXREG\.TRY_ALLOC\S* \w+, 0xe0",
        "setmaxnreg.dec to 56": r"USETMAXREG\.DEALLOC\S* 0x38",
    }
    yield from lacking(function, wanted)
    if function.registers != 168:
        yield "does not start with the 168 registers that setmaxnreg shares out"

    # The last product of a group signals gsb0. When ptxas serializes, each is a group of its own.
    groups = function.count(scores) // (dim // 16) + function.count(values) // (keys // 16)
    if function.count(r"HGMMA.*gsb0") != groups:
        yield "has its wgmma serialized"

    if spoils_a_product(function):
        yield "touches a register of a wgmma in flight"

    # Nearly all of a step's exponentials must come between its products and their last wait. The gated loop has two.
    marks = {values: "v", r"MUFU\.EX2": "e", r"WARPGROUP\.DEPBAR\.LE gsb0, 0x0": "w"}
    if len(re.findall(f"ve{{{3 * keys // 8},}}w", spelled(kept_path(function, dim), marks))) != 1 + gated:
        yield "does not overlap its softmax with its products"

    # A dropped tile's vote comes first, then the next scores, and only then a wait for another warp: never for a turn.
    if gated:
        path = dropped_path(function, dim)
        order = spelled(path, {r"STS\.U8": "v", r"HGMMA.*gsb0": "s", r"SYNCS\.PHASECHK": "w"})
        if count(path, "BAR") or not re.fullmatch("(vsw+){2}", order):
            yield "makes a dropped tile wait before it starts the next scores"


def main(library: str) -> int:
    functions = read_functions(library)
    shapes = [shape for shape in SHAPES if any(arch == shape[1] for arch, _ in functions)]
    failed = not shapes
    for (kernel, arch, numbers), (mangled, dtype) in product(shapes, TYPES.items()):
        label = f"{kernel:6} {arch:6} {dtype} {' x '.join(map(str, numbers)):7}"
        pattern = f"{kernel}_kernel.*{mangled}" + "".join(f"L[ib]{number}E" for number in numbers)
        found = [function for key, function in functions.items() if key[0] == arch and re.search(pattern, key[1])]
        faults = [] if found else ["is missing"]
        for function in found:
            label += f" {function.registers} registers; {describe_cost(function, numbers[0]):75}"
            faults += (mma_faults if kernel == "mma" else hopper_faults)(function, dtype, *numbers)
            if function.local_bytes or function.count(r"(LDL|STL)\b"):
                faults.append("spills")
        print(f"{label}  {'; '.join(faults) or 'ok'}")
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
