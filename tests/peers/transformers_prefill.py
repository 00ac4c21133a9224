"""One prefill by transformers, after a short one to warm up. It prints the seconds and the likeliest next tokens."""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--ids-file", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--dtype", default="auto", help="by default the checkpoint's, as in transformers")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype, local_files_only=True)
    ids = torch.tensor([json.loads(args.ids_file.read_text())])
    with torch.inference_mode():
        model(ids[:, :64], use_cache=False, logits_to_keep=1)
        began = time.perf_counter()
        logits = model(ids, use_cache=False, logits_to_keep=1).logits[0, -1]
        seconds = time.perf_counter() - began
    print(json.dumps({"seconds": seconds, "likeliest": logits.topk(3).indices.tolist()}))


if __name__ == "__main__":
    main()
