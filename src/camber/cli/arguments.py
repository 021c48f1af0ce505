"""The arguments of the command."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from camber import __version__
from camber.report.effort import EFFORTS

SAMPLES, BATCH_SIZE, MAX_LENGTH, FIELD = 128, 8, 128, "text"
CURVATURES = ("ekfac", "kfac", "diagonal", "exact", "none")

_EXAMPLES = """examples:
  camber report train.py:build_objective
  camber report --hf distilbert/distilgpt2 --text lines.txt --params 'transformer.h.5.*'
  camber report --hf ./my-classifier --images ./validation --samples 64
  torchrun --nproc-per-node 2 -m camber report train.py:build_objective"""
_INFLUENCE_EXAMPLES = """examples:
  camber influence --hf ./my-gpt --text train.txt --queries prompts.txt --params '*.mlp.*'
  camber influence --hf ./my-classifier --images ./train --queries ./mistakes
  camber influence train.py:train_and_queries
  torchrun --nproc-per-node 2 -m camber influence train.py:train_and_queries"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"camber: error: {message} (see {self.prog} --help)\n")


def _integer(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**32:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {least} to 2^32 - 1")
        return int(text)

    return convert


def gibibytes(text: str) -> int:
    if not 2**-30 <= float(text) < math.inf:
        raise ValueError(text)
    return int(float(text) * 2**30)


def damping(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="camber", description="The curvature of neural networks.")
    parser.add_argument("--version", action="version", version=f"camber {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, about: str, examples: str | None = None) -> argparse.ArgumentParser:
        style = argparse.RawDescriptionHelpFormatter
        command = commands.add_parser(
            name, help=about, description=about, epilog=examples, formatter_class=style
        )
        _add_common(command, f"camber-{name}")
        return command

    about = "train a small CNN on handwritten digits, and report its curvature"
    _add_effort(add_command("demo", about))
    about = "measure the loss surface of a model, and write a page about it"
    report = add_command("report", about, _EXAMPLES)
    _add_effort(report)
    about = "under torchrun, spread the model's weights over the processes with fully_shard"
    report.add_argument("--shard", action="store_true", help=about)
    _add_source(report, "a camber.Objective", f"default: {SAMPLES}")
    about = "find the training samples that most help and harm some queries, and write a page"
    influence = add_command("influence", about, _INFLUENCE_EXAMPLES)
    _add_source(influence, "two camber.Objectives, to train and to query", "default: all")
    _add_influence(influence)
    options = parser.parse_args(argv)
    if options.command != "demo":
        _check_source(commands.choices[options.command], options)
    if options.command == "influence" and options.hf is not None and options.queries is None:
        influence.error("--hf needs --queries")
    return options


def _add_effort(parser: argparse.ArgumentParser) -> None:
    about = "how much to spend (default: medium)"
    parser.add_argument("--effort", choices=EFFORTS, default="medium", help=about)


def _add_influence(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("influence").add_argument
    add(
        "--queries",
        metavar="FILE",
        help="a file like --text, a folder like --images, or a FILE.py:FUNCTION that returns them",
    )
    add("--top", type=_integer(1), default=5, metavar="K", help="samples in each list (default: 5)")
    add("--curvature", choices=CURVATURES, default="ekfac", help="(default: ekfac)")
    add(
        "--damping",
        type=damping,
        metavar="X",
        help="(default: a tenth of each block's mean eigenvalue)",
    )
    add("--rank", type=_integer(1), metavar="R", help="keep queries at this rank, to save memory")


def _add_common(parser: argparse.ArgumentParser, out: str) -> None:
    add = parser.add_argument
    add("--out", type=_path, default=out, metavar="DIR", help=f"where to write (default: {out})")
    add("--seed", type=_integer(0), metavar="N", help="fixes every random choice (default: 0)")
    add("--quiet", action="store_true", help="show no progress")
    add("--traceback", action="store_true", help="show an error in full")


def _add_source(parser: argparse.ArgumentParser, result: str, samples: str) -> None:
    add = parser.add_argument
    add(
        "function",
        nargs="?",
        metavar="FILE.py:FUNCTION",
        help=f"a function that returns {result}; MODULE:FUNCTION works too",
    )
    add(
        "--params",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="parameters or modules, by name or glob pattern (default: all)",
    )
    add(
        "--samples",
        type=_integer(1),
        metavar="N",
        help=f"use a function's first N (default: all), or N random ones of --text or --images "
        f"({samples})",
    )
    add("--device", help="such as cuda or cuda:1 (default: where the model is)")
    add(
        "--memory",
        type=gibibytes,
        metavar="GIB",
        help="what each process may hold (default: half of what is free)",
    )
    add = parser.add_argument_group("Hugging Face models").add_argument
    add("--hf", metavar="NAME_OR_FOLDER", help="a causal language model or an image classifier")
    add("--text", type=_path, metavar="FILE", help="lines of text, or a CSV, TSV or JSON table")
    add("--images", type=_path, metavar="FOLDER", help="images, in one subfolder per class")
    add("--field", help=f"the column or key that holds the text (default: {FIELD})")
    add(
        "--max-length",
        type=_integer(2),
        metavar="N",
        help=f"tokens per sample; a longer text becomes several (default: {MAX_LENGTH})",
    )
    add("--batch-size", type=_integer(1), metavar="N", help=f"(default: {BATCH_SIZE})")


def _check_source(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if (options.function is None) == (options.hf is None):
        parser.error("give either FILE.py:FUNCTION or --hf")
    if options.hf is not None and (options.text is None) == (options.images is None):
        parser.error("--hf needs either --text or --images")
    needs = {
        "text": "hf",
        "images": "hf",
        "batch_size": "hf",
        "field": "text",
        "max_length": "text",
    }
    for option, needed in needs.items():
        if getattr(options, option) is not None and getattr(options, needed) is None:
            parser.error(f"--{option.replace('_', '-')} needs --{needed}")
