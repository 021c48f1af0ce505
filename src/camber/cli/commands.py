"""Runs `camber demo`, `camber report` and `camber influence`."""

import os
import random
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from camber.autograd.fsdp import find_mesh
from camber.base.errors import InvalidArgument
from camber.cli import demo, inquiries, pretrained, user_code
from camber.objective import parameters
from camber.objective.objective import Objective
from camber.report import output
from camber.report.influence import page as influence_page
from camber.report.influence.measurement import Settings, attribute
from camber.report.measurement import Announce, measure
from camber.report.subject import Subject
from camber.report.summary import summary
from camber.runtime import ranks

_Settle = Callable[[Objective], None]  # Applies the options to an objective.
_Write = Callable[[], tuple[str, list[Path]]]  # Writes the files, and gives a summary.


def run(options: Namespace) -> None:
    device = _device(getattr(options, "device", None))
    with _process_group(device) as group:
        leads = ranks.rank(group) == 0

        def announce(stage: str) -> None:
            if leads and not options.quiet:
                print(stage, file=sys.stderr, flush=True)

        if leads:
            output.prepare(options.out)
        # Ranks then build the same model, and so does a second run.
        for seed_generator in (torch.manual_seed, np.random.seed, random.seed):
            seed_generator(options.seed or 0)

        def settle(objective: Objective) -> None:
            if options.command != "demo":
                _apply(options, objective, device)
            if options.quiet or not leads:
                objective.progress = False

        job = _influence if options.command == "influence" else _report
        write = job(options, group, announce, settle)
    if leads:
        text, paths = write()
        announce("")
        print(text, f"Wrote {', '.join(map(str, paths))}", sep="\n\n")


def _report(options: Namespace, group: Any, announce: Announce, settle: _Settle) -> _Write:
    subject = _subject(options, group, announce)
    settle(subject.objective)
    if getattr(options, "shard", False):
        _shard(subject.objective)
    report = measure(subject, options.effort, announce)
    return lambda: (summary(report), output.write(report, options.out))


def _influence(options: Namespace, group: Any, announce: Announce, settle: _Settle) -> _Write:
    announce("Loading the model and the data")
    build = inquiries.of_function if options.function is not None else inquiries.of_pretrained
    inquiry = build(options, group)
    settle(inquiry.train)
    settle(inquiry.queries)
    settings = {name: getattr(options, name) for name in ("curvature", "damping", "rank", "top")}
    found = attribute(inquiry, Settings(**settings), announce)

    def write() -> tuple[str, list[Path]]:
        html = influence_page.page(found)
        return influence_page.summary(found), output.write_page(
            options.out, "influence", html, found
        )

    return write


def _subject(options: Namespace, group: Any, announce: Announce) -> Subject:
    if options.command == "demo":
        announce("Training a small CNN on handwritten digits")
        return demo.subject(options.seed or 0, group)
    announce("Loading the model and the data")
    if options.function is not None:
        return user_code.subject(options.function, options.samples, group)
    return pretrained.subject(options, group)


def _apply(options: Namespace, objective: Objective, device: torch.device | None) -> None:
    """Lets the options override the objective's own settings."""
    if options.seed is not None or not objective.has_own_seed:  # A report is repeatable.
        objective.seed = options.seed or 0
    if options.params:
        objective.layout = parameters.choose(objective.model, options.params)
    for module in (objective.model, objective.loss):
        if device is not None and isinstance(module, torch.nn.Module):
            module.to(device)
    # Left unset, the algorithms would keep to 4 GiB, too little for a language model's basis.
    memory = options.memory or objective.memory
    if memory is None:
        home = next(objective.model.parameters()).device
        sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if home.type == "cpu" else 1
        memory = objective.budget(home) // sharing
    objective.memory = min(ranks.gather(objective.group, memory))


def _shard(objective: Objective) -> None:
    """Applies `fully_shard`, unless the user's function has."""
    from torch.distributed.device_mesh import DeviceMesh  # Late, as they take a second.
    from torch.distributed.fsdp import fully_shard

    if objective.group is None:
        raise InvalidArgument("--shard needs several processes. Start it with torchrun.")
    if find_mesh(objective.model) is None:
        kind = next(objective.model.parameters()).device.type
        # camber gathers each weight on its own, so one unit at the root serves as well as many.
        fully_shard(objective.model, mesh=DeviceMesh.from_group(objective.group, kind))


def _device(name: str | None) -> torch.device | None:
    """The named device. Under torchrun, an accelerator without an index is the rank's own."""
    if name is None:
        return None
    try:
        device = torch.device(name)
        if device.type != "cpu" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise InvalidArgument(f"Cannot use --device {name}: {cause}. Try --device cpu.") from error
    return device


@contextmanager
def _process_group(device: torch.device | None) -> Iterator[Any]:
    """All the processes that torchrun started, or `None` for a single one."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield dist.group.WORLD  # a caller's own group, if there is one
        return
    if device is not None and device.type != "cpu":
        torch.accelerator.set_device_index(device)
    dist.init_process_group(
        "gloo" if device is None else dist.get_default_backend_for_device(device)
    )
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
        # Gloo's threads free the last tensors, and abort the process if Python is shutting down by
        # then. They cannot be joined, as DTensor's caches keep the group alive.
        time.sleep(0.5)
