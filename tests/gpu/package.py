"""Usage: python3 -m gpu.package torch|transformers DEVICE...

Checks the Python package on real devices: what neither the emulator nor a CPU can show, such as streams and CUDA
graphs. It prints what it found. check.py runs it, with the package on PYTHONPATH.
"""

import importlib
import importlib.metadata
import math
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TOKENS, HEADS = 700, 4
OLDEST = {"torch": {"torch": (2, 6)}, "transformers": {"torch": (2, 8), "transformers": (5, 17)}}  # of pyproject.toml


def plain(q: Tensor, k: Tensor, v: Tensor, seen: Tensor) -> Tensor:
    q, k, v = (t.repeat_interleave(HEADS // t.shape[2], 2).transpose(1, 2) for t in (q, k, v))
    scores = (q @ k.mT / math.sqrt(q.shape[3])).masked_fill(~seen, -math.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def require_right(what: str, out: Tensor, q: Tensor, k: Tensor, v: Tensor, seen: Tensor) -> None:
    """FlashAttention's own bound: twice the error of plain attention in that type."""
    expected = plain(q.double(), k.double(), v.double(), seen)
    error, rounding = (float((result - expected).abs().max()) for result in (out, plain(q, k, v, seen)))
    if not error <= 2 * rounding:
        sys.exit(f"{what} on {q.device} in {q.dtype} is off by {error:.1e}, over the bound of {2 * rounding:.1e}")


def check_function(attend: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    q, k, v = (torch.randn(2, TOKENS, heads, head_dim, device=device, dtype=dtype) for heads in (HEADS, 2, 2))
    position = torch.arange(TOKENS, device=device)
    causal = position <= position[:, None]
    require_right("dense attention", attend(q, k, v, causal=True), q, k, v, causal)

    # Even heads keep every tile, and odd heads only those on the diagonal.
    thresholds = torch.tensor([[-math.inf], [1e30]] * (HEADS // 2), device=device)
    kept = causal & ((position // 128 == position[:, None] // 128) | (thresholds[:, :, None] < 0))
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    require_right("compiled BSFA", compiled(q, k, v, causal=True, thresholds=thresholds), q, k, v, kept)

    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            out = attend(q, k, v, causal=True)
        v.normal_()
        graph.replay()
        require_right("a CUDA graph's replay", out, q, k, v, causal)


def check_torch(devices: list[torch.device]) -> str:
    attend = importlib.import_module("ringfill").flash_attn_func
    for device in devices:
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        with torch.cuda.stream(stream):
            check_function(attend, device, torch.bfloat16, 128)
            check_function(attend, device, torch.float16, 64)
    return f"dense, gated, compiled and in a CUDA graph, on {' and '.join(map(str, devices))}"


def check_transformers(devices: list[torch.device]) -> str:
    """On a GPU, transformers compiles a static cache's steps and chunks into CUDA graphs."""
    transformers: Any = importlib.import_module("transformers")
    importlib.import_module("ringfill.transformers")
    shape = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 512}
    config = transformers.LlamaConfig(**shape, num_attention_heads=HEADS, num_key_value_heads=2, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="ringfill")
    model.to(devices[0], torch.float16).eval()

    prompt, count = 512, 6
    ids = torch.randint(512, (2, prompt), device=devices[0])
    mask = (torch.arange(prompt + count) >= torch.tensor([[0], [150]])).to(ids)
    options = {"cache_implementation": "static", "prefill_chunk_size": 128, "eos_token_id": None, "pad_token_id": 0}
    outputs = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": count, "do_sample": False}
    result = model.generate(ids, attention_mask=mask[:, :prompt], **options, **outputs)

    model.set_attn_implementation("sdpa")
    rounded = model(result.sequences, mask).logits[:, prompt - 1 : -1]
    expected = model.float()(result.sequences, mask).logits[:, prompt - 1 : -1]
    error, rounding = (float((t - expected).norm() / expected.norm()) for t in (torch.stack(result.logits, 1), rounded))
    found = f"generating with a static cache {error:.1e} (bound {2 * rounding:.1e}: twice sdpa's error)"
    if not error <= 2 * rounding:
        sys.exit(found)
    return found


def skip_old_packages(part: str) -> None:
    for package, oldest in OLDEST[part].items():
        version = importlib.metadata.version(package)
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            sys.exit(f"skipped: python3 has {package} {version}, and this needs {oldest[0]}.{oldest[1]}")


def main() -> None:
    part, *names = sys.argv[1:]
    skip_old_packages(part)
    devices = [torch.device(name) for name in names]
    if devices[0].type == "cuda" and not torch.cuda.is_available():
        sys.exit(f"skipped: PyTorch {torch.__version__} has no CUDA")
    try:
        importlib.import_module("ringfill")
    except ModuleNotFoundError as error:
        if error.name == "ringfill":
            raise
        sys.exit(f"skipped: python3 has no {error.name}")
    torch.manual_seed(0)
    with torch.no_grad():
        print({"torch": check_torch, "transformers": check_transformers}[part](devices))


if __name__ == "__main__":
    main()
