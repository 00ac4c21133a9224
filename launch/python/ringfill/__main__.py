"""python -m ringfill convert SOURCE OUT"""

import argparse
import os
import sys

from ._output import WriteFailed
from .calibration import convert_thresholds


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m ringfill")
    commands = parser.add_subparsers(dest="command", required=True)
    convert = commands.add_parser("convert", help="turn a threshold file of BSFA's authors into a calibration")
    convert.add_argument("source", help="their file, such as thresholds_64k.pt")
    convert.add_argument("out", help="the calibration to write, such as llama.safetensors")
    arguments = parser.parse_args(words)
    try:
        calibration = convert_thresholds(arguments.source, arguments.out)
    except (OSError, ValueError) as error:
        parser.exit(1 if isinstance(error, WriteFailed) else 2, f"ringfill: {error}\n")
    _, layers, heads, _ = calibration.thresholds.shape
    try:
        print(f"model        {layers} layers of {heads} heads, up to {calibration.length:,} tokens")
        print(f"keep         {', '.join(map(str, calibration.keep))}")
        print(f"calibration  {arguments.out}", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush again as it ends
        parser.exit(1, f"ringfill: cannot write to standard output: {error.strerror}.\n")


if __name__ == "__main__":
    main()
