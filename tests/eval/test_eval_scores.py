import json
import random
import subprocess

import pytest

from eval import plain_scores
from harness import BUILD

PIECES = [
    "a",
    "An",
    "THE",
    "then",
    "whale",
    "Whale's",
    "whales",
    "É",
    "é",
    "İz",
    "ΟΔΟΣ",
    "οδος",
    "白鯨",
    "12",
    "012",
    "٣",
]
PIECES += ["²", "_", "-", "—", "’", ".", "\u0301", " ", " ", " ", " ", "\n", "\t", "\x1c", "\u00a0", "\x07"]
CLASSES = ["City", "Other", "location", "Other location", "Other entity", "entity", "ion"]


def text(draw, pieces):
    return "".join(draw.choices(pieces, k=draw.randrange(9)))


def case(draw, benchmark, task):
    if benchmark == "longbench_v2":
        openings = ["The correct answer is ", "**The correct** answer is *", "the correct answer is ", "The correct "]
        endings = ["(A)", "(B)", "(*B*)", "A", "B", "Both", "(B", "(E)", "b", "?", ""]
        answer = " ".join(draw.choice(openings) + draw.choice(endings) for _ in range(draw.randrange(5)))
        return [benchmark, task, answer, [draw.choice("AB")], None]
    if task in ("trec", "lsht"):
        return [benchmark, task, text(draw, [*CLASSES, " ", "\n"]), [draw.choice(CLASSES)], draw.sample(CLASSES, 7)]
    references = [text(draw, PIECES) for _ in range(draw.randint(1, 3))]
    if task.startswith("passage_"):
        references = ["12" if task == "passage_count" else "Paragraph 12"]
    answer = text(draw, PIECES) + draw.choice(references).swapcase() * draw.randrange(3) + text(draw, PIECES)
    return [benchmark, task, answer.replace("σ", "s"), references, None]


@pytest.mark.parametrize(
    ("benchmark", "task"),
    [("longbench", task) for task in ("hotpotqa", "triviaqa", "trec", "passage_count", "passage_retrieval_en")]
    + [("ruler", task) for task in ("niah_multivalue", "vt", "qa_2")]
    + [("longbench_v2", "")],
)
def test_every_score_is_the_plain_one(benchmark, task):
    draw = random.Random(0)
    cases = [case(draw, benchmark, task) for _ in range(1500)]
    program = BUILD / "tests/bin/score_answers"
    done = subprocess.run(program, input=json.dumps(cases), capture_output=True, text=True, check=True)
    expected = [getattr(plain_scores, benchmark)(*one[1:]) for one in cases]
    scores = [float(word) for word in done.stdout.split()]
    assert [one for one, got, right in zip(cases, scores, expected, strict=True) if not abs(got - right) < 1e-12] == []
    assert 0.05 < sum(expected) / len(expected) < 0.95
