"""Multiple-choice scoring, and the files that questions come in."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import puna_command
from support.tiny import long

import puna
from puna.engine.runner import Runner
from puna.workshop.evaluate import questions
from puna.workshop.evaluate.questions import Question

ASKED = [
    {
        "question": "The river is low, so the ferry " * 9 + "will",
        "choices": ["wait", "cross by boat", "go"],
        "answer": 1,
    },
    {"question": "A question:\n", "choices": ["yes", "no, " * 100], "answer": 0},
    {"question": "It spells </s> and", "choices": [" goes on", "<s>"], "answer": 0},
] * 6
CLEAN = [Question("Two, and 2?", ["4", "five", "6"], 0), Question('Say "no"\nnow', ["é", "no"], 1)]


def read(tmp_path, content, style=None):
    (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return questions.parse(questions.rows_of(tmp_path / "file"), style)


def expected_logprobs(model, tokenizer, asked):
    alone = tokenizer.tokenize(asked["question"], add_special=True)
    scores = []
    for choice in asked["choices"]:
        space = " " * (asked["question"][-1] != "\n" and choice[0] != " ")
        ids = tokenizer.tokenize(asked["question"] + space + choice, add_special=True)
        assert ids[: len(alone)] == alone
        rows = torch.tensor(model.reference(ids)).log_softmax(1)
        scores.append(sum(rows[i - 1, ids[i]].item() for i in range(len(alone), len(ids))))
    return scores


@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_scores_are_those_of_transformers(name):
    found = puna.evaluate(long(name).gguf, ASKED, threads=1)
    tokenizer = puna.load_tokenizer(long(name).gguf)
    assert found.questions == found.questions[:3] * 6
    right = []
    for asked, answered in zip(ASKED[:3], found.questions):
        scores = expected_logprobs(long(name), tokenizer, asked)
        assert answered.logprobs == pytest.approx(scores, rel=1e-3)
        each = np.divide(scores, list(map(len, asked["choices"])))
        right.append([np.argmax(scores) == asked["answer"], each.argmax() == asked["answer"]])
    assert [found.accuracy, found.normalized, found.chance] == pytest.approx([*np.mean(right, 0), 4 / 9])


@pytest.mark.parametrize("name", ["llama", "gemma2", "mamba2"])
def test_a_question_is_read_once_and_gives_the_same_bits(name, monkeypatch):
    counts = []
    run_batch = Runner.run

    def counted(runner, runs):
        counts.extend(run.end - run.start for run in runs)
        return run_batch(runner, runs)

    monkeypatch.setattr(Runner, "run", counted)
    with puna.load(long(name).gguf, threads=1) as model:
        ids = model.tokenize(ASKED[0]["question"])
        puna.evaluate(model, [ASKED[0] | {"answer": "A"}])
        assert len(ids) < sum(counts) < 1.5 * len(ids)
        for start in (0, 70, len(ids) - 1, 70):
            assert np.array_equal(model.predict(ids, start=start, cache=True), model.logits(ids)[start:])


def test_the_command(tmp_path):
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, ASKED[:1])))
    command = ["evaluate", long("llama").gguf, tmp_path / "q.jsonl"]
    assert "from-0 or from-1" in puna_command(*command, status=1)[1]
    assert json.loads(puna_command(*command, "--answers", "from-1", "--json")[0])["questions"][0]["answer"] == 0
    with pytest.raises(puna.ContextError, match="question 1"):
        puna.evaluate(long("llama").gguf, ASKED, context=16)


@pytest.mark.parametrize(
    "content",
    [
        'question,A,B,C,answer\n"Two, and 2?",4,five,6,A\n"Say ""no""\nnow",é,no,,b',
        "\ufeffsep=;\r\n\r\nID; Answer;Question;Choice 2;Choice 1;Choice 3;\r\n;;;;;;\r\n7;1;Two, and 2?;five;4;6;\r\n"
        '8;2.0;"Say ""no""\r\nnow"; no ;é\r\n\r\n',
        "Quiz\t\t\nquestion\toption_a\toption_b\toption_c\tlabel\n"
        'Two, and 2?\t4\tfive\t6\t4\n"Say ""no""\nnow"\té\tno\t\tno',
        '\ufeff\r\n{"Question": "Two, and 2?", "choices": [4, "five", 6], "answer": 0}\r\n\r\n'
        '{"ctx": "Say \\"no\\"\\nnow", "endings": ["é", "no"], "label": "1"}\r\n',
        json.dumps([{"question": q.text, "choices": q.choices, "answer": "AB"[q.answer]} for q in CLEAN], indent=1),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert read(tmp_path, content) == CLEAN


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "neither"),
        ("question,A,B,answer\n", "no questions"),
        ("question,A,C,answer\nq,x,y,A", "none missing"),
        ("question,A,B,B,answer\nq,x,y,z,A", "one name"),
        ("question,A,B,answer\nq,x,y,A\nq, so,x,y,A", "line 3 has more cells"),
        ("question,A,B,C,answer\nq,x,,y,A", "line 2 has '' for a choice"),
        ("question,A,B,answer\nq,x,y,A\nq,x,y,C", "line 3: the answer 'C'"),
        ("question,A,B,answer\nq,2,1,1\nq,2,3,2", "from-1 or text"),
        ('question,A,B,answer\n"q,x,y,A', "not sound CSV"),
        ("question,A,B,answer\né,x,y,A".encode("cp1252"), "UTF-8"),
        ('{"question": "q", "choices": ["x", "y"], "answer": 0}\n{', "line 2 is not JSON"),
        ('{"question": "q", "choices": "xy", "answer": 0}', "list"),
        ('{"question": "q", "choices": ["x", "y"]}', "no answer"),
    ],
)
def test_what_is_unclear_is_refused(content, cause, tmp_path):
    with pytest.raises(puna.RequestError, match=cause):
        read(tmp_path, content)


def test_any_text_is_read_or_refused(tmp_path):
    words = ["question,A,B,answer\n", "q,x,y,A\n", '{"question":', '"choices":', '"answer":', *'",;[]{}\n\r\0 1A']

    @settings(derandomize=True, deadline=None, max_examples=200)
    @given(st.lists(st.sampled_from(words)).map("".join))
    def check(content):
        try:
            assert all(question.answer < len(question.choices) for question in read(tmp_path, content))
        except puna.RequestError as error:
            assert "\n" not in str(error)

    check()
