"""`camber report file.py:function`, and mistakes in the arguments."""

import subprocess
import sys

import pytest


def numbers(found):
    return [found["loss"], *found["largest"]["values"], *(x["noise"] for x in found["layers"])]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "camber", "report", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--images" in done.stdout
    assert "camber.cli" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.slow
def test_a_file_a_module_and_a_generator_give_the_same(report, work):
    found = report("problem.py:build")
    assert (found["samples"], found["parameters"]) == (23, 43)
    for reference in ("problem:build", f"{work}/problem.py:stream", "problem.py:sharded"):
        assert numbers(report(reference)) == pytest.approx(numbers(found))
    written = {path.name for path in (work / "camber-report").iterdir()}
    assert written == {"report.html", "report.json", "density.png"}


def test_samples_takes_the_first(report):
    expected = report("problem.py:first_twelve")
    for function in ("build", "stream"):
        found = report(f"problem.py:{function}", "--samples", 12)
        assert numbers(found) == pytest.approx(numbers(expected))
        assert [s["preview"] for s in found["top_samples"]] == [
            s["preview"] for s in expected["top_samples"]
        ]


@pytest.mark.slow
def test_the_device_changes_no_number(report, device):
    found = report("problem.py:build", "--device", device)
    assert numbers(found) == pytest.approx(numbers(report("problem.py:build")))


def test_params_and_seed(report):
    found = report("problem.py:build", "--params", "2", "0.b*", "--seed", 3)
    assert [(x["name"], x["parameters"]) for x in found["layers"]] == [("0", 5), ("2", 18)]
    assert found["seed"] == 3
    assert found["loss"] != report("problem.py:build")["loss"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "either FILE.py:FUNCTION or --hf"),
        ("problem.py", "does not name a function"),
        ("absent.py:build", "no file absent.py"),
        ("absent.inner:build", "no module absent.inner"),
        ("problem.py:biuld", "It has: on, build"),
        ("problem.py:needs_argument", "width"),
        ("problem.py:gives_model", "returned a Linear"),
        ("problem.py:fails", "KeyError in problem.py, line"),
        ("problem.py:holds_nan", "not finite on batch 0"),
        ("problem.py:build --params head", "'head' matches no parameter"),
        ("problem.py:build --device gpu", "Cannot use --device gpu"),
        ("problem.py:build --device cuda:99", "Cannot use --device cuda:99"),
        ("problem.py:build --samples 0", "--samples"),
        ("problem.py:build --memory nan", "--memory"),
        ("problem.py:build --out lines.txt", "it is a file"),
        ("problem.py:build --text lines.txt", "--text needs --hf"),
        ("--hf ./absent", "either --text or --images"),
        ("--hf ./absent --text lines.txt", "no folder ./absent"),
        ("--hf ./absent --text absent.txt", "Cannot read absent.txt"),
        ("--hf ./absent --images absent", "Cannot read the folder absent"),
    ],
)
def test_a_mistake_gives_one_line(mistake, arguments, cause):
    assert cause in mistake(*arguments.split())
