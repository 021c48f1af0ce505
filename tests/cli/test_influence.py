"""`camber influence` against the library, and against plain autograd for the tokens."""

import json

import pytest
import torch
from torch.nn import functional as F

import camber
from camber.cli import main
from tests.cli.inputs import LINES
from tests.cli.test_torchrun import torchrun

FUNCTIONS = """
from problem import *


def shuffled():
    train = on(DataLoader(TensorDataset(x, y), 5, shuffle=True))
    return train, camber.Objective(train.model, train.loss, (x[:2], y[:2]))


def own_shards(group):
    train = sharded(group)
    return train, camber.Objective(train.model, train.loss, (x[:2], y[:2]))


def data():
    return x[:2], y[:2]


def other_model():
    return on(data())


def same_model():
    torch.manual_seed(0)
    return on(data())
"""
QUERIES = ["the cat ran on the mat", "a dog is shut"]


@pytest.fixture
def influence(work, capsys):
    """Runs `camber influence` and gives its JSON."""
    (work / "pair.py").write_text(FUNCTIONS)
    (work / "queries.txt").write_text("\n".join(QUERIES))

    def run(*arguments):
        assert main(["influence", "--traceback", *map(str, arguments)]) == 0
        out, error = capsys.readouterr()
        assert "mislabelled" in out
        assert "[1/" in error
        return json.loads((work / "camber-influence" / "influence.json").read_text())

    return run


def listed(found):
    return [[*q["helpful"], *q["harmful"]] for q in found["queries"]] + [found["suspects"]]


def assert_same(found, expected):
    for row, other in zip(listed(found), listed(expected), strict=True):
        assert [(s["index"], s["preview"]) for s in row] == [
            (s["index"], s["preview"]) for s in other
        ]
        numbers = [
            [x["score"] for s in own for x in (s, *(s["tokens"] or ()))] for own in (row, other)
        ]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-3, abs=1e-5)


def test_a_function_gives_the_librarys_scores(influence):
    found = influence("pair.py:shuffled", "--curvature=exact", "--damping=0.1", "--top=3")
    import pair

    torch.manual_seed(0)
    train, queries = pair.shuffled()
    scores = camber.Influence(train, camber.GGN(train), 0.1).scores(queries)
    assert (found["samples"], len(found["suspects"])) == (23, 6)
    for query, row in zip(found["queries"], scores, strict=True):
        for kind, top in (("helpful", row.topk(3)), ("harmful", row.topk(3, largest=False))):
            assert [s["index"] for s in query[kind]] == top.indices.tolist()
            assert [s["score"] for s in query[kind]] == pytest.approx(top.values.tolist())
            assert all(s["preview"]["text"] == f"target {pair.y[s['index']]}" for s in query[kind])


def test_queries_may_come_from_a_second_function(influence):
    expected = influence("pair.py:shuffled", "--curvature=none")
    for train, queries in (("build", "data"), ("stream", "same_model")):
        found = influence(
            f"problem.py:{train}", "--queries", f"pair.py:{queries}", "--curvature=none"
        )
        assert_same(found, expected)
    assert influence("pair.py:shuffled", "--samples=7")["samples"] == 7


@pytest.mark.slow
def test_each_token_has_its_share(influence, language_model):
    import transformers

    source = "--hf", language_model, "--text", "lines.txt", "--queries", "queries.txt"
    found = influence(*source, "--curvature=none", "--batch-size=2")
    model = transformers.AutoModelForCausalLM.from_pretrained(language_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model)

    def gradients(text):
        ids = torch.tensor(tokenizer(text)["input_ids"])
        terms = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        each = (torch.autograd.grad(t, list(model.parameters()), retain_graph=True) for t in terms)
        return torch.stack([torch.cat([g.flatten() for g in own]) for own in each])

    texts = [line for line in LINES if " " in line]
    total = sum(len(text.split()) - 1 for text in texts)
    for query, row in zip([*QUERIES, None], listed(found), strict=True):
        for sample in row:
            own = gradients(texts[sample["index"]])
            asked = own.sum(0) * 5 / total if query is None else gradients(query).mean(0)
            assert "".join(token["text"] for token in sample["tokens"]) == texts[sample["index"]]
            expected = [0, *(own @ asked / total).tolist()]
            assert [t["score"] for t in sample["tokens"]] == pytest.approx(expected, 1e-3, 1e-5)
    assert found["notes"] == ["Left out 1 text of fewer than two tokens."]

    for options in (["--max-length=4", "--rank=2"], ["--curvature=exact", "--params=*.ln_f.*"]):
        for sample in (s for row in listed(influence(*source, "--top=1", *options)) for s in row):
            assert sum(t["score"] for t in sample["tokens"]) == pytest.approx(sample["score"], 1e-2)


@pytest.mark.slow
def test_an_image_helps_itself_most(influence, image_model, pets):
    found = influence("--hf", image_model, "--images", pets, "--queries", pets)
    assert len(found["queries"]) == 5
    for query in found["queries"]:
        assert query["helpful"][0]["preview"] == query["preview"]
        assert query["preview"]["image"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["problem.py:build"], "two camber.Objectives"),
        (["problem.py:build", "--queries", "pair.py:other_model"], "other weights"),
        (["--hf", "name", "--text", "lines.txt"], "needs --queries"),
        (["--hf", "name", "--text", "lines.txt", "--queries", "no.txt"], "Cannot read no.txt"),
        (["pair.py:shuffled", "--damping", "-1"], "invalid damping"),
    ],
)
def test_a_mistake_is_one_line(influence, capsys, arguments, message):
    try:
        status = main(["influence", "--quiet", *arguments])
    except SystemExit as stop:
        status = stop.code
    out, error = capsys.readouterr()
    assert (status in (1, 2), out, error.count("\n")) == (True, "", 1)
    assert message in error


DRIVER = """
import json, os, sys
import torch.distributed as dist
from camber.cli import main

dist.init_process_group("gloo")
for index, arguments in enumerate(json.loads(sys.argv[1])):
    assert not main(["influence", "--out", f"out{index}", *arguments])
dist.destroy_process_group()
# Gloo's threads can abort a process while Python shuts down, so that is skipped.
sys.stdout.flush()
os._exit(0)
"""


@pytest.mark.slow
def test_two_processes_find_what_one_finds(influence, work, language_model):
    text = ["--hf", str(language_model), "--text", "lines.txt", "--queries", "queries.txt"]
    cases = [
        ["pair.py:shuffled", "--curvature=exact", "--damping=0.1", "--samples=18"],
        [*text, "--curvature=none", "--top=1"],
    ]
    (work / "driver.py").write_text(DRIVER)
    done = torchrun("driver.py", json.dumps([*cases, ["pair.py:own_shards"]]))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 3
    exact, texts, shards = (
        json.loads((work / f"out{n}/influence.json").read_text()) for n in range(3)
    )
    alone = influence(*cases[0])
    assert_same(exact | {"suspects": []}, alone | {"suspects": []})  # Those rest on random labels.
    assert_same(texts, influence(*cases[1]))
    assert (shards["ranks"], shards["samples"]) == (2, 23)
    assert {s["preview"]["name"][:7] for s in shards["suspects"]} == {"rank 0,", "rank 1,"}
