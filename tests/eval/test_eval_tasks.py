import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from eval import plain_scores
from eval.samples import (
    ANSWER_LENGTHS,
    TEMPLATES,
    longbench,
    pick,
    prompts_of,
    read_lines,
    ruler,
    write_lines,
    write_settings,
)
from harness import execute, refusal, report
from model.checkpoints import greedy

WINDOW = "window:sink=0,local=64"
FOLDERS = {"dense": Path("out/dense"), WINDOW: Path("out/window_sink=0,local=64")}
QUESTIONS = {
    "hotpotqa": longbench("hotpotqa", [2, 40, 7]),
    "trec": longbench("trec", [3, 40]),
    "gov_report": longbench("gov_report", [2]),
    "vt": ruler([2, 6]),
}
FILES = {"hotpotqa": "hotpotqa_e.jsonl", "trec": "t.jsonl", "gov_report": "g.jsonl", "vt": "vt/validation.jsonl"}


@pytest.fixture
def flags(talker):
    files = [word for task, path in FILES.items() for word in ("--tasks", write_lines(path, QUESTIONS[task]))]
    return ["tasks", "--model", talker, *files, *write_settings()]


def official_prompt(tokenizer, task, question, limit, chat):
    text, prefix = (question["input"], question["answer_prefix"]) if task == "vt" else (None, "")
    text = text or TEMPLATES[task].format(**question)
    ids = tokenizer(text).input_ids
    if len(ids) > limit:
        text = "".join(
            tokenizer.decode(end, skip_special_tokens=True) for end in (ids[: limit // 2], ids[-(limit // 2) :])
        )
    if not chat or task == "trec":
        return tokenizer(text + prefix).input_ids
    turn = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    return turn["input_ids"] + tokenizer(prefix, add_special_tokens=False).input_ids


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_the_prompts_are_those_of_the_official_scripts(flags, tokenizer, chat):
    expected = [
        {
            "id": f"{task}-{i}",
            "generate": ANSWER_LENGTHS.get(task, 30),
            "ids": official_prompt(tokenizer, task, question, 401, chat),
        }
        for task, questions in QUESTIONS.items()
        for i, question in enumerate(questions)
    ]
    assert prompts_of(*flags, "--truncate", 401, *chat) == expected


def test_nothing_is_cut_unasked_and_fit_leaves_room_for_the_answer(flags):
    assert "hotpotqa_e.jsonl, line 2: it has" in refusal("eval", *flags)
    prompt = pick(prompts_of(*flags, "--truncate", "fit", "--chat"), id="hotpotqa-1")
    assert 690 < len(prompt["ids"]) + prompt["generate"] <= 700


def test_it_writes_what_the_scorers_read_and_resumes(flags, talker, tokenizer):
    job = ["eval", *flags, "--truncate", 401, "--attention", WINDOW, "--out", "out"]
    report(*job, "--samples", 1, ranks=2)
    done = execute(*job)
    assert done.returncode == 2 and "Add --resume" in done.stderr
    with open(FOLDERS[WINDOW] / "trec.jsonl", "a") as file:
        file.write('{"pred": "cut sho')
    done = execute(*job, "--resume")
    assert "holds 8 of the 16 answers" in done.stderr and "8 of those ran on other hardware" in done.stderr

    for task, questions in QUESTIONS.items():
        copied = (
            ["index", "input", "outputs", "length"] if task == "vt" else ["answers", "all_classes", "length", "_id"]
        )
        for folder in FOLDERS.values():
            lines = read_lines(folder / f"{task}.jsonl")
            assert [[line[name] for name in copied] for line in lines] == [
                [q[name] for name in copied] for q in questions
            ]
            assert task != "vt" or lines[0]["others"] == {}
    answer, _ = greedy(talker, official_prompt(tokenizer, "hotpotqa", QUESTIONS["hotpotqa"][1], 401, False), 5)
    assert read_lines("out/dense/hotpotqa.jsonl")[1]["pred"] == tokenizer.decode(answer)
    done = execute(*job, "--resume", "--chat")
    assert done.returncode == 2 and "another question, model or flags" in done.stderr

    # These stand for the answers of a model that knows something. Resuming scores them, and runs nothing.
    answers = iter(
        ["A white ship", "whale!", "?", "\nlocation, Other location\nCity", "City", "-", "41 WHALES", "41"] * 3
    )
    means = {}
    for spec, folder in FOLDERS.items():
        for task in QUESTIONS:
            lines = [line | {"pred": next(answers)} for line in read_lines(folder / f"{task}.jsonl")]
            write_lines(folder / f"{task}.jsonl", lines)
            score = plain_scores.ruler if task == "vt" else plain_scores.longbench
            rights = [(line.get("answers") or line["outputs"], line.get("all_classes")) for line in lines]
            means[spec, task] = 100 * np.mean([score(task, a["pred"], *r) for a, r in zip(lines, rights, strict=True)])
        means[spec, "all"] = np.mean([means[spec, task] for task in ("hotpotqa", "trec", "vt")])
        next(answers)
    for row in report(*job, "--resume")["rows"]:
        if row["task"] == "gov_report":
            assert (row["metric"], row["score"], row["seconds"]) == ("none", None, None)
            continue
        assert row["score"] == pytest.approx(means[row["attention"], row["task"]])
        assert row["change"] == pytest.approx(row["score"] - means["dense", row["task"]], abs=1e-6)
    assert means["dense", "all"] > means[WINDOW, "all"] > 0


def test_a_pruner_has_predictions_of_its_own(talker):
    job = ["tasks", "--model", talker, "--tasks", write_lines("vt.jsonl", ruler([40])), "--truncate", "fit"]
    cut = "cut:after=1,entropy=1,mass=0,last=128"
    prompts_of(*job)
    _, row = report("eval", *job, "--prune", cut, "--out", "out")["rows"]
    assert row["attention"] == cut and row["scored_share"] < 1
    (request,) = report("run", "--model", talker, "--batch", "prompts.jsonl", "--prune", cut)["requests"]
    pruned, dense = (read_lines(f"out/{name}/vt.jsonl")[0]["pred"] for name in (cut.replace(":", "_"), "dense"))
    assert pruned == request["text"] != dense


def test_predictions_of_version_1_are_read(talker):
    """Its answers belong to another model, which only a line that was understood can show."""
    write_lines("vt.jsonl", QUESTIONS["vt"])
    Path("out/dense").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("predictions-version-1.jsonl"), "out/dense/vt.jsonl")
    message = refusal("eval", "tasks", "--model", talker, "--tasks", "vt.jsonl", "--out", "out", "--resume")
    assert "vt.jsonl, line 1: it comes from another question, model or flags" in message


def test_a_file_may_be_saved_as_people_do(talker):
    flags = ["tasks", "--model", talker, "--tasks", "hotpotqa.jsonl", *write_settings()]
    questions = longbench("hotpotqa", [1, 2])
    write_lines("hotpotqa.jsonl", questions)
    expected = prompts_of(*flags)
    lines = [json.dumps(q | {"answers": 7, "dataset": None, "note": 1e30}, sort_keys=True) for q in questions]
    Path("hotpotqa.jsonl").write_bytes(f"\ufeff{lines[0]} \r\n\r\n\ufeff{lines[1]}".encode())
    assert prompts_of(*flags) == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"context": None}, 'line 2: "context" must be a string. Also at fault: line 3.'),
        ({"answers": []}, 'line 2: "answers" is empty.'),
        ({"all_classes": None}, 'line 2: "all_classes" must be a list'),
    ],
)
def test_a_bad_line_is_named(talker, change, words):
    good, *others = longbench("trec", [1, 1, 1])
    write_lines("trec.jsonl", [good, *(question | change for question in others)])
    assert words in refusal("eval", "tasks", "--model", talker, "--tasks", "trec.jsonl", *write_settings())


def test_a_task_needs_its_template_and_a_name_of_its_own(talker):
    job = ["eval", "tasks", "--model", talker, "--tasks", write_lines("a.jsonl", longbench("musique", [1, 1]))]
    assert "need --templates" in refusal(*job)
    assert refusal(*job, *write_settings()).endswith("has no template for the task musique.")
    write_lines("a.jsonl", longbench("../trec", [1]))
    assert "cannot name a task" in refusal(*job, *write_settings())
    write_lines("a.jsonl", longbench("trec", [1]))
    assert "both hold the task trec" in refusal(*job, "--tasks", "./a.jsonl", *write_settings())


def test_a_file_of_two_tasks_is_refused(talker):
    both = write_lines("both.jsonl", longbench("trec", [1]) + longbench("hotpotqa", [1]))
    message = refusal("eval", "tasks", "--model", talker, "--tasks", both, *write_settings())
    assert "line 2" in message and "each task a file of its own" in message
