"""FlashAttention 2's flash_attn_func, forward only, with BSFA's gate as an option.

flash_attn_func checks its arguments and calls the operator ringfill::attention, which torch.compile keeps in its graph.
"""

import math
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from . import _library

_TYPES = {torch.float32: _library.FP32, torch.bfloat16: _library.BF16, torch.float16: _library.FP16}
_INT_MAX = 2**31 - 1  # ctypes would wrap a larger number round
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


class _Gate(TypedDict, total=False):
    thresholds: Tensor | None
    sink: int
    first_position: int
    tile_counts: Tensor | None


@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ..., **gate: Unpack[_Gate],
) -> Tensor: ...  # fmt: skip
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: tuple[int, int] = ..., softcap: float = ..., alibi_slopes: None = ..., deterministic: bool = ...,
    *, return_attn_probs: Literal[True], **gate: Unpack[_Gate],
) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    thresholds: Tensor | None = None,
    sink: int = 0,
    first_position: int = 0,
    tile_counts: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention of q [batch, queries, heads, head dim] over k and v [batch, keys, KV heads, head dim].

    Masks are aligned to the bottom right: the last query's own key is the last key. window_size = (left, right) shows a
    query that many keys before and after its own, and -1 all of them. With return_attn_probs the result is (out, lse
    [batch, heads, queries], an empty tensor), as FlashAttention's is without dropout. It is always deterministic.

    thresholds [heads, query blocks] turns BSFA on, for causal attention of more than one query. The first `sink` key
    tiles are kept whatever they score. first_position is that of k[:, 0], where a cache has dropped earlier keys.
    The tiles scored and kept are added to tile_counts, two int64 on q's device.
    """
    for name, given in (("dropout_p", dropout_p), ("softcap", softcap), ("alibi_slopes", alibi_slopes is not None)):
        if given:
            raise NotImplementedError(f"ringfill's attention does not support {name}.")
    if softmax_scale is not None and not _SMALLEST_SCALE <= softmax_scale < math.inf:
        raise ValueError(f"softmax_scale must be a finite number above zero, not {softmax_scale}.")
    check_tensors(q, k, v)
    if thresholds is not None:
        _check_thresholds(thresholds, q)
    if tile_counts is not None:
        _check_counts(tile_counts, q)

    left, right = window_size[0], 0 if causal else window_size[1]
    out, lse = _operator(
        q, k, v, softmax_scale, left, right, thresholds, sink, first_position, tile_counts, return_attn_probs
    )
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    left: int,
    right: int,
    thresholds: Tensor | None,
    sink: int,
    first_position: int,
    tile_counts: Tensor | None,
    with_lse: bool,
) -> tuple[Tensor, Tensor]:
    """All that needs an address, which a compiler cannot trace. Without with_lse, the second result is empty."""
    dtype = q.dtype
    q, k, v = _readable(q), _readable(k), _readable(v)
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:3] if with_lse else (0, 0, 0), dtype=torch.float32)

    call = _describe(q, k, v, out)
    call.scale = scale or 0
    _set_mask(call, left, right)
    call.sink_tiles, call.first_position = (max(-_INT_MAX, min(count, _INT_MAX)) for count in (sink, first_position))
    if thresholds is not None:
        thresholds = thresholds.float().contiguous()
        call.thresholds, call.threshold_blocks = thresholds.data_ptr(), thresholds.shape[1]
    if tile_counts is not None:
        call.tile_counts = tile_counts.data_ptr()
    if with_lse:
        call.lse = lse.data_ptr()

    # PyTorch reuses a freed block only for later work on its stream, so temporaries may go once the call is queued.
    workspace = q.new_empty(_library.workspace_bytes(call), dtype=torch.uint8)
    call.workspace = workspace.data_ptr()
    # Left to the library, the way back to the thread's own GPU could start a context there.
    with torch.cuda.device(q.get_device()):
        _library.attend(call)
    return out.to(dtype), lse.transpose(1, 2).contiguous()


_operator = torch.library.custom_op("ringfill::attention", _launch, mutates_args=["tile_counts"])


@_operator.register_fake
def _empty_results(q: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    with_lse = arguments[-1]
    return q.new_empty(q.shape), q.new_empty((batch, heads, queries) if with_lse else (0, 0, 0), dtype=torch.float32)


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(
            "q must be [batch, queries, heads, head dim], and k and v [batch, keys, KV heads, head dim], "
            f"but they are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    if not q.device == k.device == v.device or q.device.type not in ("cpu", "cuda") or q.is_cuda and torch.version.hip:
        raise ValueError(f"q, k and v must be on the CPU or one NVIDIA GPU, not {q.device}, {k.device} and {v.device}.")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _TYPES or (q.is_cuda and q.dtype == torch.float32):
        raise ValueError(
            f"q, k and v must all be bfloat16, float16 or, on the CPU, float32, not {q.dtype}, {k.dtype} and {v.dtype}."
        )
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise NotImplementedError("ringfill's attention has no gradients. Call it under torch.no_grad().")


def _check_thresholds(thresholds: Tensor, q: Tensor) -> None:
    if thresholds.ndim != 2 or thresholds.shape[0] != q.shape[2] or thresholds.shape[1] == 0:
        raise ValueError(f"thresholds must be [{q.shape[2]} heads, query blocks], not {list(thresholds.shape)}.")
    if thresholds.device != q.device:
        raise ValueError(f"thresholds must be on {q.device}, as q is, not on {thresholds.device}.")


def _check_counts(counts: Tensor, q: Tensor) -> None:
    if (counts.shape, counts.dtype, counts.device) != ((2,), torch.int64, q.device) or not counts.is_contiguous():
        raise ValueError(f"tile_counts must be two adjacent int64 on {q.device}.")


def _readable(tensor: Tensor) -> Tensor:
    """The tensor itself wherever the kernels can read it in place, or else a copy."""
    if not tensor.is_cuda:
        tensor = tensor.float()
    aligned = tensor.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in tensor.stride()[:3])
    if tensor.stride(3) == 1 and (aligned or not tensor.is_cuda):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _describe(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> _library.Call:
    if max(*q.shape, *k.shape) > _INT_MAX:
        raise ValueError(f"no axis of q or k may be longer than {_INT_MAX:,}.")
    call = _library.Call(type=_TYPES[q.dtype], keys=k.shape[1], kv_heads=k.shape[2], threads=torch.get_num_threads())
    call.batch, call.queries, call.heads, call.head_dim = q.shape
    call.q, call.k, call.v, call.out = (_library.Strided(t.data_ptr(), *t.stride()[:3]) for t in (q, k, v, out))
    if q.is_cuda:
        call.gpu, call.stream = q.device.index, torch.cuda.current_stream(q.device).cuda_stream
    return call


def _set_mask(call: _library.Call, left: int, right: int) -> None:
    call.window = 0 if left < 0 else min(left + 1, _INT_MAX)
    if right == 0:
        call.mask = _library.CAUSAL
    elif right < 0:
        call.mask = _library.FULL
    else:
        call.mask, call.ahead = _library.BAND, min(right, _INT_MAX)
