"""The arguments of the command."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from camber import __version__
from camber.report.effort import EFFORTS

SAMPLES, BATCH_SIZE, MAX_LENGTH, FIELD = 128, 8, 128, "text"

_EXAMPLES = """examples:
  camber report train.py:build_objective
  camber report --hf distilbert/distilgpt2 --text lines.txt --params 'transformer.h.5.*'
  camber report --hf ./my-classifier --images ./validation --samples 64
  torchrun --nproc-per-node 2 -m camber report train.py:build_objective"""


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


def _path(text: str) -> Path:
    return Path(text).expanduser()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="camber", description="The curvature of neural networks.")
    parser.add_argument("--version", action="version", version=f"camber {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "train a small CNN on handwritten digits, and report its curvature"
    _add_common(commands.add_parser("demo", help=about, description=about), "camber-demo")
    about = "measure the loss surface of a model, and write a page about it"
    report = commands.add_parser(
        "report",
        help=about,
        description=about,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    _add_common(report, "camber-report")
    _add_report(report)
    options = parser.parse_args(argv)
    if options.command == "report":
        _check_source(report, options)
    return options


def _add_common(parser: argparse.ArgumentParser, out: str) -> None:
    add = parser.add_argument
    add("--out", type=_path, default=out, metavar="DIR", help=f"where to write (default: {out})")
    add("--effort", choices=EFFORTS, default="medium", help="how much to spend (default: medium)")
    add("--seed", type=_integer(0), metavar="N", help="fixes every random choice (default: 0)")
    add("--quiet", action="store_true", help="show no progress")
    add("--traceback", action="store_true", help="show an error in full")


def _add_report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "function",
        nargs="?",
        metavar="FILE.py:FUNCTION",
        help="a function that returns a camber.Objective; MODULE:FUNCTION works too",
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
        f"(default: {SAMPLES})",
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
