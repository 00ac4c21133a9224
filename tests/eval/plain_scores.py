"""The scores of LongBench and RULER in plain Python, whose strings decide what a letter, a digit and a space are."""

import re
import string
from collections import Counter

WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


def words(text):
    pieces = re.split(r"(\W)", text.lower().translate(WITHOUT_PUNCTUATION))
    return Counter("".join(" " if piece in ("a", "an", "the") else piece for piece in pieces).split())


def f1(answer, reference, classes):
    given, right = words(answer), words(reference)
    shared = sum(min(count, right[word]) for word, count in given.items())
    return shared and 2 / (sum(given.values()) / shared + sum(right.values()) / shared)


def named_class(answer, reference, classes):
    """LongBench's list shrinks under its loop."""
    named, place = [name for name in classes if name in answer], 0
    while place < len(named):
        if named[place] != reference and named[place] in reference:
            del named[place]
        place += 1
    return (reference in named) / max(len(named), 1)


def number(answer, reference, classes):
    numbers = re.findall(r"\d+", answer)
    return numbers.count(re.search(r"\d+", reference)[0]) / max(len(numbers), 1)


def longbench(task, answer, references, classes):
    if task in ("trec", "triviaqa", "lsht"):
        answer = answer.lstrip("\n").partition("\n")[0]
    metric = named_class if task in ("trec", "lsht") else number if task.startswith("passage_") else f1
    return max(metric(answer, reference, classes) for reference in references)


def ruler(task, answer, references, classes):
    answer = "".join("\n" if letter < " " else letter for letter in answer.strip()).strip().lower()
    found = [reference.lower() in answer for reference in references]
    return float(any(found)) if task.startswith("qa_") else sum(found) / len(found)


def longbench_v2(task, answer, references, classes):
    _, *rests = answer.replace("*", "").split("The correct answer is ")
    bracketed = [rest[1] for rest in rests if rest[:3] in ("(A)", "(B)", "(C)", "(D)")]
    bare = [rest[0] for rest in rests if rest[:1] in ("A", "B", "C", "D")]
    return float((bracketed + bare)[:1] == references)
