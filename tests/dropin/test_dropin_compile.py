"""Under torch.compile, ringfill's attention makes as many graphs as PyTorch's own, and gives its eager result."""

import pytest
import torch
import transformers
from ringfill import flash_attn_func
from ringfill.transformers import bsfa

from calib import plain_bsfa
from dropin.test_dropin_attention import inputs
from dropin.test_dropin_transformers import THRESHOLDS, assert_same, generate, load
from model.checkpoints import build


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Graphs(list):
    """A compiler that keeps each graph, and runs it as it is."""

    def __init__(self):
        torch.compiler.reset()

        def compiler(graph, _inputs, **_options):  # no method, since transformers would copy the list with it
            self.append(graph)
            return graph

        self.compiler = compiler

    def calls(self):
        """How often each graph calls one of ringfill's operators."""
        return [sum(str(node.target).startswith("ringfill.") for node in graph.graph.nodes) for graph in self]


@pytest.mark.parametrize("dtype, gated", [(torch.float32, True), (torch.bfloat16, False)])
def test_the_operator_passes_opcheck(dtype, gated):
    q, k, v = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs(140, 270, dtype=dtype))
    thresholds, counts = (torch.full((4, 2), 3.0), torch.zeros(2, dtype=torch.int64)) if gated else (None, None)
    torch.library.opcheck(torch.ops.ringfill.attention, (q, k, v, None, -1, 0, thresholds, 1, 0, counts, gated))


def test_the_padded_operator_passes_opcheck():
    padding = torch.arange(50) >= torch.tensor([[0], [33]])
    arguments = (*inputs(20, 60), torch.tensor(True), padding, torch.tensor(30), 0, None, None, "ringfill", 0, 0)
    torch.library.opcheck(torch.ops.ringfill.padded_attention, arguments)


def test_flash_attn_func_is_one_node_of_one_graph_for_every_length():
    def block(q, k, v, thresholds, counts):
        gate = {"thresholds": thresholds, "tile_counts": counts}
        out, lse, _ = flash_attn_func(2 * q, k, v, causal=True, return_attn_probs=True, **gate)
        return out + 1, lse, counts

    graphs = Graphs()
    compiled = torch.compile(block, backend=graphs.compiler, dynamic=True)
    for length in (300, 411):
        arguments = (*inputs(length, length), torch.full((4, 3), 7.5))
        got, expected = (run(*arguments, torch.zeros(2, dtype=torch.int64)) for run in (compiled, block))
        torch.testing.assert_close(got, expected, atol=0, rtol=0)
        assert 0 < got[2][1] < got[2][0]
    assert graphs.calls() == [1]


@pytest.mark.parametrize("name, chunk", [("llama", 128), ("mistral", None)])
def test_a_compiled_static_cache_makes_as_many_graphs_as_with_sdpa(tmp_path, prompt, name, chunk):
    """transformers compiles the steps of decoding, and a prefill too where it is in chunks."""
    folder, prompts = build(name, tmp_path), [prompt(384, 1), prompt(200, 2)]
    sparse = bsfa(plain_bsfa.save(tmp_path / "calibration", THRESHOLDS, [2]))
    options, calls = {"cache_implementation": "static", "prefill_chunk_size": chunk}, {}
    for attention in ("sdpa", sparse):
        model, graphs = load(folder, attention), Graphs()
        config = transformers.CompileConfig(backend=graphs.compiler, mode=None)
        config._compile_all_devices = True
        assert_same(generate(model, prompts, compile_config=config, **options), generate(model, prompts, **options))
        calls[attention] = graphs.calls()
    assert len(calls[sparse]) == len(calls["sdpa"])
    assert set(calls[sparse]) == ({0, 2} if chunk else {0})  # one for each layer of a prefill


@pytest.mark.parametrize("name, padded, use_cache", [("mistral", True, True), ("llama", False, False)])
def test_a_compiled_model_is_one_graph(tmp_path, prompt, name, padded, use_cache):
    model, graphs = load(build(name, tmp_path), "ringfill"), Graphs()
    compiled, ids = torch.compile(model, backend=graphs.compiler), torch.tensor(prompt(400)).view(2, 200)
    for start in (7, 90):
        mask = (torch.arange(200) >= torch.tensor([[0], [start]])) if padded else None
        assert torch.equal(*(run(ids, mask, use_cache=use_cache).logits for run in (compiled, model)))
    assert graphs.calls() == [2]
