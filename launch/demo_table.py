"""Usage: demo_table.py MODEL DENSE.json OTHER.json...

Sets the reports of `ringfill run --json` side by side, each against the first. A real model's need --logprobs.
"""

import json
import sys
from pathlib import Path


def main() -> None:
    model, *names = sys.argv[1:]
    reports = [json.loads(Path(name).read_text()) for name in names]
    dense, real = reports[0], not model.startswith("random:")
    dense_perplexity = dense["requests"][0]["perplexity"]
    if real and dense_perplexity is None:
        sys.exit("The text is one token long, so it has no perplexity. Give a longer one.")

    ring = "one rank" if dense["ranks"] == 1 else "{ranks} ranks over {transport}".format(**dense)
    print("\n{}: {tokens:,} tokens on {} ({device}, {dtype}, {kernel} kernel)".format(model, ring, **dense))
    quality = f"{'perplexity':>12}{'change':>9}" if real else ""
    print(f"{'attention':<16}{'seconds':>9}{'speed-up':>10}{'tiles kept':>12}{quality}")
    for report in reports:
        seconds = report["seconds"]["prefill"]
        speed_up = dense["seconds"]["prefill"] / seconds
        kept = report["tiles"]["kept"] / dense["tiles"]["kept"]
        perplexity = report["requests"][0]["perplexity"]
        quality = f"{perplexity:>12.3f}{perplexity / dense_perplexity - 1:>+9.2%}" if real else ""
        print(f"{report['attention']:<16}{seconds:>9.3f}{speed_up:>9.2f}x{kept:>12.1%}{quality}")
    if real:
        print("BSFA judges 128 queries at once, so its perplexity is not strictly causal: later tokens sway the gate.")
    else:
        print("These weights are built in and random. They show speed alone, and say nothing of quality.")


if __name__ == "__main__":
    main()
