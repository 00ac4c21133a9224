"""--generate, against transformers' greedy search."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

from harness import EMULATED, execute, refusal, report, write_ids
from model.checkpoints import build, edit_config, greedy, reference

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(model, ids, count, folder, *flags, **options):
    file = write_ids(folder / "ids.json", ids)
    (request,) = report("run", "--model", model, "--ids-file", file, "--generate", count, *flags, **options)["requests"]
    assert request["generated_ids"][0] == request["next_token"] and request["text"] == ""
    return request["generated_ids"]


@pytest.mark.parametrize(
    ("length", "count", "ranks", "flags"),
    [(1, 5, 1, []), (7, 1, 2, []), (300, 140, 1, []), (700, 20, 3, []), (251, 20, 3, ["--speeds", "1,1,2"])],
)
def test_the_tokens_are_transformers(llama, prompt, length, count, ranks, flags, tmp_path):
    expected, lead = greedy(llama, prompt(length), count)
    assert lead > 1e-3 and len(expected) == count
    assert generate(llama, prompt(length), count, tmp_path, *flags, ranks=ranks) == expected


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "mistral", "qwen3-layer-types"])
def test_every_family(name, prompt, tmp_path):
    model = build(name, tmp_path)
    assert generate(model, prompt(260), 12, tmp_path, ranks=2) == greedy(model, prompt(260), 12)[0]


@pytest.mark.parametrize("source", ["generation_config.json", "config.json"])
def test_it_stops_at_an_end_token(llama, prompt, source, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    endless = greedy(llama, prompt(200), 10)[0]
    (model / "generation_config.json").unlink()
    if source == "config.json":
        edit_config(model, {"eos_token_id": endless[4]})
    else:
        (model / source).write_text(json.dumps({"eos_token_id": [514, endless[4]]}))
    expected = greedy(model, prompt(200), 10)[0]
    assert len(expected) <= 5 and generate(model, prompt(200), 10, tmp_path, ranks=2) == expected


def with_settings(model, folder, **settings):
    copy = shutil.copytree(model, folder / "model")
    (copy / "generation_config.json").write_text(json.dumps(settings))
    return copy


@pytest.fixture(scope="module")
def rut(llama, prompt):
    """A prompt, and its plain answer. The answer's first token, and its first pair, are in the prompt."""
    ids = prompt(300, 3).tolist()
    for _ in range(9):
        answer = greedy(llama, ids, 12)[0]
        if ids[:3] == [ids[-1], *answer[:2]]:
            return ids, answer
        ids[:3] = [ids[-1], *answer[:2]]
    raise AssertionError("the answer keeps changing")


SETTINGS = {
    "repetition_penalty": lambda a: {"repetition_penalty": 1.5, "do_sample": True, "temperature": 0.7, "top_k": 20},
    "a reward for repeats": lambda a: {"repetition_penalty": 0.7},
    "no_repeat_ngram_size": lambda a: {"no_repeat_ngram_size": 3},
    "suppress_tokens": lambda a: {"suppress_tokens": [a[3], 9999]},
    "begin_suppress_tokens": lambda a: {"begin_suppress_tokens": a},
    "bad_words_ids": lambda a: {"bad_words_ids": [[a[1]], a[2:5], [7, a[0]]], "eos_token_id": [514]},
    "a bad word that ends": lambda a: {"bad_words_ids": [[a[1]]], "eos_token_id": a[1]},
    "min_new_tokens": lambda a: {"min_new_tokens": 3, "min_length": 999, "eos_token_id": a[2]},
    "min_length": lambda a: {"min_length": 303, "eos_token_id": a[2]},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_generation_config_is_followed(llama, rut, name, tmp_path):
    ids, plain = rut
    model = with_settings(llama, tmp_path, **SETTINGS[name](plain))
    expected = greedy(model, ids, 12)[0]
    assert expected not in (plain, plain[:3]) and generate(model, ids, 12, tmp_path) == expected


def test_a_penalty_counts_cached_tokens_in_each_request_of_a_ring(llama, rut, tmp_path):
    ids, plain = rut
    model, cache = with_settings(llama, tmp_path, repetition_penalty=4.0), tmp_path / "kv"
    report("run", "--model", model, "--ids-file", write_ids(tmp_path / "head", ids[:140]), "--kv-out", cache)
    lines = [{"id": n, "ids": ids[140:end], "generate": n} for n, end in ((1, 300), (9, 300), (6, 170), (0, 300))]
    (tmp_path / "batch").write_text("\n".join(map(json.dumps, lines)))
    *asked, unasked = report("run", "--model", model, "--kv-in", cache, "--batch", tmp_path / "batch", ranks=3)[
        "requests"
    ]
    for line, request in zip(lines, asked, strict=False):
        assert request["generated_ids"] == greedy(model, ids[:140] + line["ids"], line["generate"])[0]
    assert unasked["next_token"] == plain[0] != asked[0]["next_token"]


@pytest.mark.parametrize(
    "setting",
    [{"num_beams": 4}, {"stop_strings": ["."]}, {"forced_eos_token_id": 0}, {"repetition_penalty": "1.1"}],
    ids=str,
)
def test_what_cannot_be_followed_is_refused_by_name(llama, setting, tmp_path):
    job = ["run", "--model", with_settings(llama, tmp_path, **setting), "--ids-file", write_ids(tmp_path / "ids", [1])]
    assert next(iter(setting)) in refusal(*job, "--generate", 2)
    assert report(*job)["tokens"] == 1


def test_a_setting_at_its_default_does_nothing(llama, rut, tmp_path):
    defaults = {"num_beams": 1, "min_length": 0, "bad_words_ids": None, "token_healing": False, "stop_strings": []}
    assert generate(with_settings(llama, tmp_path, **defaults), rut[0], 12, tmp_path) == rut[1]


@pytest.mark.skipif(not EMULATED.exists(), reason="ringfill-emulated is built only where there is CUDA")
@pytest.mark.parametrize(("ranks", "dtype"), [(1, "fp16"), (2, "bf16")])
def test_on_the_emulator(llama, prompt, ranks, dtype, tmp_path):
    """Rounding may tip a close call, so each token must be the best to within twice transformers' own bf16 error."""
    ids = list(prompt(270))
    for token in generate(llama, ids, 6, tmp_path, "--dtype", dtype, ranks=ranks, program=EMULATED):
        exact, rounded = (reference(llama, ids, t)[0] for t in (torch.float32, torch.bfloat16))
        assert exact[token] >= exact.max() - 2 * np.abs(rounded - exact).max()
        ids.append(token)
    assert len(ids) == 276


def test_a_real_answer_is_streamed_whole(smollm2):
    """Its characters span tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{smollm2}/tokenizer.json")
    text = "Say it thrice: 猫が好き 🐈, 猫が好き 🐈,"
    expected = greedy(smollm2, tokenizer.encode(text).ids, 14)[0]
    assert "\ufffd" in tokenizer.decode(expected[:1]) + tokenizer.decode(expected[:2])
    done = execute("run", "--model", SMOLLM2, "--prompt", text, "--generate", 14, ranks=2)
    assert done.stdout.startswith(tokenizer.decode(expected) + "\n\ntokens "), done.stderr


def test_a_chat_ends_with_its_turn_whatever_the_config_says(smollm2, tmp_path):
    """As in a fine-tune that kept its base's end token."""
    model = tmp_path / "model"
    shutil.copytree(smollm2, model, copy_function=os.symlink, ignore=shutil.ignore_patterns("generation_*"))
    (model / "generation_config.json").write_text('{"eos_token_id": 0}')
    chat = ["--model", model, "--chat", "--question", "What is the capital of Norway?"]
    ids = report("tokenize", *chat)["ids"]
    expected = greedy(smollm2, ids, 14)[0]
    assert expected[-1] == 2
    for flags in (chat, ["--model", model, "--ids-file", write_ids(tmp_path / "ids", ids)]):
        (request,) = report("run", *flags, "--generate", 14)["requests"]
        assert (request["generated_ids"], request["text"]) == (expected, "The capital of Norway is Oslo.")
