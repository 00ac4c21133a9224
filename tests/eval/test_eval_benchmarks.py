"""Each benchmark's files as they are published, and the score that its own scorer gives."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from eval.samples import longbench, pick, prompts_of, read_lines, ruler, story, write_lines, write_settings
from harness import execute, refusal, report
from model.tokenizer.chats import PLAIN_CHATML, publish

SPECIAL = "<|reserved_special_token_3|>"
QUESTION = {"input": story(2) + "Which city?", "outputs": ["Oslo", "Christiania", "the capital"]}
ROW = {"prompt": story(2), "question": "Which city?", "answers": ["Oslo"]}
CHOICES = {
    "_id": "66fc",
    "difficulty": "easy",
    "length": "short",
    "question": " Which city? ",
    **{f"choice_{letter}": f"{city}\n" for letter, city in zip("ABCD", ["Rome", "Oslo", "Bern", "Riga"], strict=True)},
    "answer": "B",
    "context": story(2),
}


def tasks(model, *paths):
    return ["tasks", "--model", model, *(word for path in paths for word in ("--tasks", path))]


def scores(job, *flags):
    return {row["task"]: row["score"] for row in report("eval", *job, *flags)["rows"]}


@pytest.mark.parametrize("tokens", [("Oslo", SPECIAL), ("<think>", "Bergen?", "</think>", "Oslo")])
def test_special_tokens_and_thoughts_are_no_part_of_an_answer(parrot, tokens):
    write_lines("hotpotqa.jsonl", [question | {"answers": ["Oslo"]} for question in longbench("hotpotqa", [2])])
    assert scores(tasks(parrot(*tokens), "hotpotqa.jsonl"), *write_settings(), "--out", "out") == {"hotpotqa": 100}
    assert read_lines("out/dense/hotpotqa.jsonl")[0]["pred"] == "Oslo"


@pytest.mark.parametrize(
    ("prefix", "tokens", "answer"),
    [
        ("", ("<think>", "Oslo?"), ""),
        ("<think>\n", ("Oslo", "</think>", "Bergen"), "Bergen"),
        ("<think>\n", ("Oslo", SPECIAL), ""),
        ("<think>\nThe city is", ("Oslo", "</think>", "Bergen"), "Oslo</think>Bergen"),
    ],
)
def test_an_answer_starts_where_the_thoughts_end_or_at_its_prefix(parrot, prefix, tokens, answer):
    job = tasks(parrot(*tokens), write_lines("qa.jsonl", [QUESTION | {"answer_prefix": prefix}]))
    assert scores(job, "--chat", "--out", "out") == {"qa": 100 if "Oslo" in answer else 0}
    assert read_lines("out/dense/qa.jsonl")[0]["pred"] == answer


def test_an_answer_ends_with_its_turn_whatever_the_config_says(parrot):
    assert scores(tasks(parrot("Oslo", "<|eot_id|>", " user"), write_lines("qa.jsonl", [ROW])), "--chat") == {"qa": 100}


def test_rulers_tasks_are_known_under_their_real_names(parrot):
    any_one, each = (100, 32), (100 / 3, 128)
    files = {
        "qa_1/validation_4096.jsonl": ("qa_1_4096", *any_one),
        "qa_1/8192/test.jsonl": ("qa_1_8192", *any_one),
        "ruler_qa_squad.jsonl": ("ruler_qa_squad", *any_one),
        "16k_QA-2.jsonl": ("16k_QA-2", *any_one),
        "synthetic/4096/data/qa_2/validation.jsonl": ("qa_2.4096", *any_one),
        "synthetic/8192/data/qa_2/validation.jsonl": ("qa_2.8192", *any_one),
        "qa_1/niah.4k.jsonl": ("niah.4k", *each),
        "qa_1/niah.8k.jsonl": ("niah.8k", *each),
        "ruler_vt_16k.jsonl": ("ruler_vt_16k", 100 / 3, 30),
        "cwe/validation.jsonl": ("cwe", 100 / 3, 120),
    }
    job = tasks(parrot("Oslo", SPECIAL), *(write_lines(path, [QUESTION]) for path in files))
    assert [(p["id"], p["generate"]) for p in prompts_of(*job)] == [(f"{n}-0", g) for n, _, g in files.values()]
    found = scores(job, "--out", "out")
    del found["all"]
    assert found == pytest.approx({name: score for name, score, _ in files.values()})
    assert {path.stem for path in Path("out/dense").iterdir()} == set(found)


@pytest.mark.parametrize("path", ["mine.jsonl", "qatar.jsonl", "qa_1/mine.jsonl", "mine/validation.jsonl"])
def test_a_task_that_ruler_lacks_asks_for_its_metric(parrot, path):
    job = tasks(parrot("Oslo", SPECIAL), write_lines(path, [QUESTION]))
    assert "Give --metric" in refusal("eval", *job)
    assert list(scores(job, "--metric", "match-any").values()) == [100]


def test_a_task_that_longbench_lacks_asks_for_its_metric(parrot):
    write_lines("templates.json", [{"mine": "{prompt} {question}"}])
    job = [*tasks(parrot("Oslo", SPECIAL), write_lines("mine.jsonl", [ROW])), "--templates", "templates.json"]
    assert "Give --metric" in refusal("eval", *job, "--generate", 4)
    assert scores(job, "--generate", 4, "--metric", "f1") == {"mine": 100}


def test_two_files_of_one_longbench_task_are_two_tasks(talker):
    paths = ["trec.4k.jsonl", "trec.8k.jsonl", "hotpotqa.jsonl", "hotpotqa_e.jsonl"]
    job = tasks(talker, *(write_lines(path, longbench(Path(path).stem.split(".")[0], [1])) for path in paths))
    names = [prompt["id"] for prompt in prompts_of(*job, *write_settings())]
    assert names == ["trec.4k-0", "trec.8k-0", "hotpotqa.hotpotqa-0", "hotpotqa.hotpotqa_e-0"]


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_an_input_that_holds_the_chat_template_gets_no_second(talker, tokenizer, chat):
    def turn(text):
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )

    short, long = (question | {"input": turn(question["input"])} for question in ruler([2, 40]))
    without_start = short | {"input": short["input"].removeprefix(tokenizer.bos_token)}
    in_one_line = short | {"input": short["input"].replace("\n", " ")}
    write_lines("vt.jsonl", [short, without_start, in_one_line, long])
    write_lines("rows.jsonl", [{"prompt": short["input"] + " It was", "answers": ["Whale"]}])
    whole, started, flat, cut, row = prompts_of(*tasks(talker, "vt.jsonl", "rows.jsonl"), "--truncate", 400, *chat)
    expected = tokenizer(short["input"] + " It was", add_special_tokens=False).input_ids
    assert whole["ids"] == started["ids"] == row["ids"] == expected
    assert flat["ids"] == tokenizer(in_one_line["input"] + " It was", add_special_tokens=False).input_ids
    assert (cut["ids"][:60], cut["ids"][-15:]) == (expected[:60], expected[-15:]) and len(cut["ids"]) < 410


def test_a_document_that_quotes_a_chat_still_gets_the_template(talker, tokenizer):
    quote = "It sends [INST] Hello [/INST] to the model."
    files = (
        write_lines("v2.jsonl", [CHOICES | {"context": quote}]),
        write_lines("rows.jsonl", [ROW | {"prompt": quote}, {"prompt": quote + " Why?", "answer": "So"}]),
        write_lines("qa.jsonl", [QUESTION | {"input": quote + " Why?"}]),
    )
    texts = [tokenizer.decode(prompt["ids"]) for prompt in prompts_of(*tasks(talker, *files), "--chat")]
    assert [text.endswith("assistant<|end_header_id|>\n\n") for text in texts] == [True] * 4


def test_longbench_v2_is_scored_from_its_one_array(parrot):
    Path("data.json").write_text(json.dumps([CHOICES, CHOICES | {"answer": "C", "difficulty": "hard"}], indent=4))
    job = tasks(parrot("The correct answer is **(B)**."), "data.json")
    assert scores(job, "--out", "out") == scores(job, "--out", "out", "--resume") == {"longbench_v2": 50}
    lines = read_lines("out/dense/longbench_v2.jsonl")
    read = [[line[name] for name in ("pred", "judge", "difficulty", "length")] for line in lines]
    assert read == [["B", True, "easy", "short"], ["B", False, "hard", "short"]]
    assert scores(tasks(parrot("Oslo", SPECIAL), write_lines("v2.jsonl", [CHOICES])), "--out", "out") == {"v2": 0}
    assert read_lines("out/dense/v2.jsonl")[0]["pred"] is None


def test_longbench_v2_takes_its_own_template(talker, tokenizer):
    job = tasks(talker, write_lines("v2.jsonl", [CHOICES]))
    (ours,) = prompts_of(*job)
    assert "Which city?\n(A) Rome\n(B) Oslo\n(C) Bern\n(D) Riga\n" in tokenizer.decode(ours["ids"])
    Path("0shot.txt").write_bytes(b"<$DOC$>\r\n$Q$ $5 {$C_D$} $C_C$ $C_B$ $C_A$.")
    (theirs,) = prompts_of(*job, "--templates", "0shot.txt")
    assert theirs["ids"] == tokenizer(f"<{story(2).strip()}>\nWhich city? $5 {{Riga}} Bern Oslo Rome.").input_ids
    assert theirs["generate"] == 128


def test_plain_rows_are_scored(parrot):
    rows = [ROW, ROW | {"answers": "Oslo harbour"}, {"prompt": "Which city?", "answer": "Rome"}]
    (row,) = report("eval", *tasks(parrot("Oslo", SPECIAL), write_lines("qa.jsonl", rows)))["rows"]
    assert (row["task"], row["metric"], row["score"]) == ("qa", "f1", pytest.approx(100 * (1 + 2 / 3 + 0) / 3))


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_plain_rows_are_asked_as_run_asks_them(talker, chat):
    write_lines("rows.jsonl", [ROW | {"id": 0, "generate": 3}, ROW | {"id": 1, "prompt": story(40), "generate": 5}])
    report("eval", *tasks(talker, "rows.jsonl"), "--truncate", "fit", "--out", "out", *chat)
    run = report(
        "run", "--model", talker, "--batch", "rows.jsonl", "--truncate", "fit", "--truncate-side", "middle", *chat
    )
    assert [line["pred"] for line in read_lines("out/dense/rows.jsonl")] == [r["text"] for r in run["requests"]]


@pytest.mark.parametrize(
    ("good", "change", "words"),
    [
        (ROW, {"prompt": None}, '"prompt" must be the document'),
        (ROW, {"prompt": ""}, '"prompt" must be the document'),
        (ROW, {"question": 7}, '"question" must be a string'),
        (ROW, {"chat": True}, 'its "chat" is true, so give --chat'),
        (ROW | {"context": story(1)}, {"context": "It is Oslo."}, 'would not see its "context"'),
        (ROW | {"input": "Which city?"}, {"question": None}, 'would not see its "input"'),
        (ROW, {"answers": None}, 'it has no "answers"'),
        (ROW, {"prompt": story(40)}, "Cut it with --truncate fit"),
        (CHOICES, {"answer": "Oslo"}, "must be A, B, C or D"),
        (CHOICES, {"choice_C": None}, '"choice_C" must be a string'),
    ],
)
def test_a_bad_row_is_named(talker, good, change, words):
    done = execute("eval", *tasks(talker, write_lines("rows.jsonl", [good, good | change])))
    assert done.returncode == 2 and "rows.jsonl, line 2: " in done.stderr and words in done.stderr


@pytest.mark.parametrize("test", ["needle", "ruler", "rows"])
def test_thinking_is_turned_off_unless_it_is_asked_for(talker, test):
    switch = (
        "{% if enable_thinking is defined and enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
    )
    model = publish(shutil.copytree(talker, Path("thinker")), "qwen3", PLAIN_CHATML + switch)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    job = {
        "needle": ["needle", "--model", model, "--length", 400, "--kind", "single-key", "--depth", 0, "--samples", 1],
        "ruler": tasks(model, write_lines("vt.jsonl", [QUESTION])),
        "rows": tasks(model, write_lines("rows.jsonl", [ROW])),
    }[test] + ["--chat", "--generate", 2]
    thinking = ["--chat-template-kwargs", '{"enable_thinking": true}']
    for flags, off in [([], True), (thinking, False)]:
        (prompt,) = prompts_of(*job, *flags)
        assert ("assistant\n<think>\n\n</think>\n\n" in tokenizer.decode(prompt["ids"])) == off
        done = execute("eval", *job, *flags, "--json")
        assert ("thinking is turned off" in done.stderr) == off
        settings = pick(json.loads(done.stdout)["rows"], depth=None)["settings"]
        assert f'{{"enable_thinking":{json.dumps(not off)}}}' in settings
