#!/usr/bin/env python3
"""Time ringfill's attention beside PyTorch's on the same shapes. It needs only PyTorch.

On a GPU, FlashAttention-3 is a peer too where its module flash_attn_interface is installed.

Each round runs `ringfill bench attention` and then every peer. A ratio is the median, over the rounds, of the peer's
time over ringfill's: above 1, ringfill is faster. Tile lists meet FlexAttention with the same block mask, and all
other cases meet dense attention. Both sides' results are checked against float64.

FlexAttention needs a compiler. With conda-forge's PyTorch on the CPU it also needs TORCHINDUCTOR_VEC_ISA_OK=1.
"""

import argparse
import importlib
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

BLOCK_ROWS, TILE_KEYS = 128, 64
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DEFAULTS = {
    "cpu": {"length": "8K,16K", "heads": "9,8", "kv_heads": "3,8", "head_dim": "64,128"},
    "cuda": {"length": "16K,32K,64K,128K", "heads": "32", "kv_heads": "8", "head_dim": "128"},
}
DENSE_PEERS = {
    "cpu": {"sdpa": SDPBackend.FLASH_ATTENTION},
    "cuda": {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION},
}

Json = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    length: str
    heads: str
    kv_heads: str
    head_dim: str


@dataclass
class Peer:
    name: str
    run: Callable[[], Tensor]
    tiles: Tensor  # bool [heads, query blocks, key tiles]: those that it attends to
    share: float | None = None  # of the tile list that it is a match for
    unavailable: str | None = None
    seconds: list[float] = field(default_factory=list)


def run_ringfill(args: argparse.Namespace, shape: Shape) -> Json:
    names = ("device", "dtype", "kernel", "threads", "repeats", "kept", "listed")
    flags = asdict(shape) | {name: getattr(args, name) for name in names}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value]
    done = subprocess.run([args.ringfill, "bench", "attention", "--json", *words], stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        sys.exit(done.returncode)
    report: Json = json.loads(done.stdout)
    return report


def listed_tiles(length: int, heads: int, share: float) -> tuple[Tensor, Tensor]:
    """The tiles below the diagonal that `bench attention --listed` visits, and the diagonal ones."""
    tile = torch.arange(math.ceil(length / TILE_KEYS))
    below = 2 * torch.arange(math.ceil(length / BLOCK_ROWS))[:, None]
    keep = (torch.round(share * (below + 2).double()).long() - 2).clamp(min=0)
    listed = [(tile < below) & ((tile + head) * keep % below.clamp(min=1) < keep) for head in range(heads)]
    return torch.stack(listed), (tile // 2 == below // 2).expand(heads, -1, -1)


def sdpa_peer(name: str, backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Peer:
    def run() -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    below, diagonal = listed_tiles(q.shape[2], q.shape[1], 1)
    return Peer(name, run, below | diagonal)


def flash3_peer(q: Tensor, k: Tensor, v: Tensor) -> Peer:
    tensors = [tensor.transpose(1, 2).contiguous() for tensor in (q, k, v)]  # its own layout

    def run() -> Tensor:
        result = importlib.import_module("flash_attn_interface").flash_attn_func(*tensors, causal=True)
        out: Tensor = result[0] if isinstance(result, tuple) else result  # early releases add the log-sum-exp
        return out.transpose(1, 2)

    below, diagonal = listed_tiles(q.shape[2], q.shape[1], 1)
    return Peer("flash3", run, below | diagonal)


def flex_peer(share: float, q: Tensor, k: Tensor, v: Tensor) -> Peer:
    def counts_and_indices(tiles: Tensor) -> tuple[Tensor, Tensor]:
        marks = tiles[None].to(q.device, torch.int32)
        return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int().contiguous()

    length = q.shape[2]
    below, diagonal = listed_tiles(length, q.shape[1], share)
    mask = BlockMask.from_kv_blocks(
        *counts_and_indices(diagonal),
        *counts_and_indices(below),
        BLOCK_SIZE=(BLOCK_ROWS, TILE_KEYS),
        mask_mod=lambda _batch, _head, query, key: query >= key,
        seq_lengths=(length, length),
    )
    options: Any = {"BLOCK_N": TILE_KEYS} if q.is_cuda else None
    compiled: Callable[..., Tensor] = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    run = partial(compiled, q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options)
    return Peer("flex", run, below | diagonal, share)


def warm_up_and_check(peer: Peer, q: Tensor, k: Tensor, v: Tensor) -> None:
    """A peer that cannot run is reported as such. One that computes something else ends the comparison."""
    try:
        got = peer.run()[0, -1, -1].double()
    except (ImportError, RuntimeError) as error:
        peer.unavailable = str(error).strip().partition("\n")[0]
        return
    seen = peer.tiles[-1, -1].repeat_interleave(TILE_KEYS)[: k.shape[2]].to(q.device)
    scores = k[0, -1, seen].double() @ q[0, -1, -1].double() / math.sqrt(q.shape[-1])
    expected = scores.softmax(0) @ v[0, -1, seen].double()
    if not (got - expected).norm() <= max(1e-4, 2 * torch.finfo(q.dtype).eps) * expected.norm():
        sys.exit(f"{peer.name} differs from float64 in the last row, so its time would mean nothing.")


def seconds_of(peer: Peer, on_gpu: bool) -> float:
    if not on_gpu:
        began = time.perf_counter()
        peer.run()
        return time.perf_counter() - began
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    peer.run()  # keeps the GPU busy while Python queues the timed run, or its delay would count against the peer
    start.record()
    peer.run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000


def make_peers(args: argparse.Namespace, report: Json) -> list[Peer]:
    dense = report["results"][0]
    q, k, v = (
        torch.randn(1, heads, dense["length"], dense["head_dim"], device=args.device, dtype=DTYPES[report["dtype"]])
        for heads in (dense["heads"], dense["kv_heads"], dense["kv_heads"])
    )
    torch.compiler.reset()  # or a sweep would reach the limit on recompiling
    peers = [sdpa_peer(name, backend, q, k, v) for name, backend in DENSE_PEERS[args.device].items()]
    if args.device == "cuda":
        peers.append(flash3_peer(q, k, v))
    for case in report["results"]:
        if case["mode"] == "list":
            peers.append(flex_peer(case["share"], q, k, v))
            if int(peers[-1].tiles.sum()) != case["tiles"]["kept"]:
                sys.exit("the block mask here is not the tile list of `ringfill bench attention`.")
    for peer in peers:
        warm_up_and_check(peer, q, k, v)
    return peers


def against(peer: Peer, own_seconds: list[float]) -> Json:
    if peer.unavailable:
        return {"unavailable": peer.unavailable}
    ratios = [theirs / ours for theirs, ours in zip(peer.seconds, own_seconds, strict=True)]
    return {
        "seconds": statistics.median(peer.seconds),
        "ratio": statistics.median(ratios),
        "ratio_range": [min(ratios), max(ratios)],
    }


def summarize(rounds: tuple[Json, ...], peers: list[Peer]) -> Json:
    """One case, from its result in each round."""
    case = rounds[0]
    seconds = [result["seconds"]["median"] for result in rounds]
    rivals = [peer for peer in peers if peer.share == (case["share"] if case["mode"] == "list" else None)]
    return (
        {key: case[key] for key in ("length", "heads", "kv_heads", "head_dim", "mode", "share", "error")}
        | {key: statistics.median(result[key] for result in rounds) for key in ("tflops", "share_of_peak", "speedup")}
        | {"seconds": statistics.median(seconds), "peers": {peer.name: against(peer, seconds) for peer in rivals}}
    )


def compare(args: argparse.Namespace, shape: Shape) -> Json:
    """ringfill's report for one shape, with results that hold the peers' too."""
    reports: list[Json] = []
    peers: list[Peer] = []
    for _ in range(args.rounds):
        reports.append(run_ringfill(args, shape))
        peers = peers or make_peers(args, reports[0])
        for peer in peers:
            if not peer.unavailable:
                times = [seconds_of(peer, args.device == "cuda") for _ in range(args.repeats)]
                peer.seconds.append(statistics.median(times))
    cases = zip(*(report["results"] for report in reports), strict=True)
    return reports[0] | {"results": [summarize(rounds, peers) for rounds in cases]}


def describe(result: Json) -> str:
    def ratio(name: str, peer: Json) -> str:
        if "unavailable" in peer:
            return f"{name} did not run: {peer['unavailable']}"
        return "{:.2f}x {} ({:.2f} to {:.2f})".format(peer["ratio"], name, *peer["ratio_range"])

    own = "{length:7} {heads:3}/{kv_heads:<3} {head_dim:4}  {mode:5} {share:4.0%} {ms:10.3f} ms {tflops:8.3f} TFLOP/s"
    own += " {share_of_peak:4.0%} of peak {speedup:5.2f}x dense"
    peers = [ratio(name, peer) for name, peer in result["peers"].items()]
    return "  ".join([own.format(ms=1000 * result["seconds"], **result), *peers])


def parse_arguments() -> tuple[argparse.Namespace, list[Shape]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ringfill", default="build/bin/ringfill", help="the program to time")
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs in each turn")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    for flag in ("dtype", "kernel", "length", "heads", "kv-heads", "head-dim", "kept", "listed"):
        parser.add_argument(f"--{flag}", help="as for `ringfill bench attention`")
    args = parser.parse_args()
    if min(args.rounds, args.repeats, args.threads) < 1:
        parser.error("--rounds, --repeats and --threads must be at least 1")
    if not shutil.which(args.ringfill):
        parser.error(f"there is no program {args.ringfill}: build it, or name it with --ringfill")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device cuda needs a GPU, and PyTorch {torch.__version__} sees none")

    defaults = DEFAULTS[args.device]
    if args.heads:
        defaults = defaults | {"kv_heads": args.heads, "head_dim": defaults["head_dim"].partition(",")[0]}
    lengths, *lists = ((getattr(args, name) or value).split(",") for name, value in defaults.items())
    count = max(map(len, lists))
    if any(len(values) not in (1, count) for values in lists):
        parser.error(f"--heads, --kv-heads and --head-dim pair up: give each one value, or {count}")
    heads = [[values[i % len(values)] for values in lists] for i in range(count)]
    return args, [Shape(length, *entry) for entry in heads for length in lengths]


def main() -> None:
    args, shapes = parse_arguments()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    results: list[Json] = []
    for shape in shapes:
        report = compare(args, shape)
        if not args.json:
            if not results:
                print("{name}, {dtype}, {kernel} kernel, PyTorch {}".format(torch.__version__, **report))
            print("\n".join(map(describe, report["results"])), flush=True)
        results += report["results"]
    if args.json:
        print(json.dumps(report | {"torch": torch.__version__, "rounds": args.rounds, "results": results}))


if __name__ == "__main__":
    main()
