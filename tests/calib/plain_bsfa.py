"""BSFA and its calibration, written plainly as a gate of methods/plain.py."""

from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.numpy import save_file

from methods import plain


@dataclass
class Outcome:
    logits: np.ndarray = None
    logprobs: np.ndarray = None
    scores: dict = field(default_factory=dict)  # (layer, head, query block): the scores of the tiles below the diagonal
    causal: int = 0
    kept: int = 0
    closest: float = np.inf  # that any score came to its threshold


def run(folder, ids, threshold=lambda layer, head, block, scores: -np.inf, sink=0, dtype=torch.float64):
    outcome = Outcome()

    def gate(layer):
        maxima = layer.tile_maxima()
        bars = np.empty((*maxima.shape[:2], 1))
        for head, block in np.ndindex(maxima.shape[:2]):
            below = outcome.scores[layer.number, head, block] = maxima[head, block, : 2 * block]
            bar = bars[head, block] = threshold(layer.number, head, block, below)
            outcome.closest = np.abs(below[np.isfinite(below)] - bar).min(initial=outcome.closest)
        return (maxima >= bars) | (layer.grid()[1] < sink)

    whole = plain.run(folder, ids, gate=gate, dtype=dtype)
    outcome.logits, outcome.logprobs = whole.logits, whole.logprobs
    outcome.causal, outcome.kept = whole.tiles["causal"], whole.tiles["kept"]
    return outcome


def table(thresholds):
    """The `threshold` argument of run() for one level's [layers, heads, blocks]."""
    return lambda layer, head, block, scores: thresholds[layer, head, min(block, thresholds.shape[-1] - 1)]


def calibrate(folder, samples, levels):
    """[levels, layers, heads, blocks]."""
    found = {}
    for ids in samples:
        for place, scores in run(folder, ids).scores.items():
            ranked = np.sort(scores)[::-1]
            found.setdefault(place, []).append(
                [ranked[k - 1 : k + 1].mean() if len(ranked) > k else -np.inf for k in levels]
            )
    thresholds = np.full([len(levels), *(np.max(list(found), axis=0) + 1)], np.nan)
    for (layer, head, block), values in found.items():
        thresholds[:, layer, head, block] = np.mean(values, axis=0)
    return thresholds


def save(path, thresholds, levels, **metadata):
    """Writes a calibration as docs/apis.md describes it, with only the fields that it must have."""
    required = {"format": "ringfill-calibration", "version": "1", "q_block": "128", "k_block": "64"}
    tensors = {"thresholds": np.ascontiguousarray(thresholds, np.float32), "keep": np.array(levels, np.int32)}
    save_file(tensors, path, required | metadata)
    return path
