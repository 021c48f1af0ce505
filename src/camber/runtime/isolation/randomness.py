"""Seeds the global generators that the user's code draws from, and touches no other.

Other threads share those generators. Seeding and restoring one that our code does not use would
give them the same numbers again and again.
"""

import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from camber.autograd.dispatch import Call
from camber.objective.seeds import GLOBAL_GENERATOR_LOCK, mix_seed

TORCH, NUMPY, PYTHON = GENERATORS = ("torch", "numpy", "python")
OWN_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_NEVER_DRAW = ("camber.", "contextlib", "torch.", "threading")


class _Generator(NamedTuple):
    """The functions of one generator. A state can be compared with `==`."""

    state: Callable[[], Any]
    restore: Callable[[Any], Any]
    seed: Callable[[int], Any]


def _torch_generator(devices: Sequence[torch.device]) -> _Generator:
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]

    def state() -> list[bytes]:
        others = (torch.get_device_module(d).get_rng_state(d) for d in accelerators)
        return [own.numpy().tobytes() for own in (torch.get_rng_state(), *others)]

    def restore(states: list[bytes]) -> None:
        host, *others = (torch.frombuffer(bytearray(own), dtype=torch.uint8) for own in states)
        torch.set_rng_state(host)
        for device, own in zip(accelerators, others, strict=True):
            torch.get_device_module(device).set_rng_state(own, device)

    def seed(number: int) -> None:
        torch.default_generator.manual_seed(number)
        for device in accelerators:
            seeded = torch.Generator(device).manual_seed(number).get_state()
            torch.get_device_module(device).set_rng_state(seeded, device)

    return _Generator(state, restore, seed)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _functions_of(generator: Any) -> _Generator:
    """For one of `OWN_GENERATORS`, or for the module `random` or `numpy.random`."""
    if isinstance(generator, torch.Generator):
        return _Generator(
            lambda: generator.get_state().tolist(),
            lambda state: generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu")),
            generator.manual_seed,
        )
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        restore = partial(setattr, bits, "state")
        return _Generator(
            lambda: _comparable(bits.state), restore, lambda seed: restore(type(bits)(seed).state)
        )
    if hasattr(generator, "getstate"):
        return _Generator(generator.getstate, generator.setstate, generator.seed)
    return _Generator(
        lambda: _comparable(generator.get_state(legacy=False)), generator.set_state, generator.seed
    )


class RandomState(NamedTuple):
    """The state of the generator that an operation is about to draw from."""

    generator: _Generator
    state: Any

    @classmethod
    def before(cls, call: Call) -> "RandomState":
        if (own := call["generator"]) is not None:
            generator = _functions_of(own)
        else:
            devices = [call["device"], *(tensor.device for _, tensor in call.operands())]
            generator = _torch_generator(list(filter(None, devices))[:1])
        return cls(generator, generator.state())

    @contextmanager
    def restored(self) -> Iterator[None]:
        with GLOBAL_GENERATOR_LOCK:
            present = self.generator.state()
            self.generator.restore(self.state)
            try:
                yield
            finally:
                self.generator.restore(present)


def _named_generators(frame: FrameType) -> tuple[str, ...]:
    """The global generators that a function could reach, judging by the names in its code."""
    module, names = frame.f_globals.get("__name__") or "", frame.f_code.co_names
    if module == "torch.random":
        return (TORCH,) if "seed" in frame.f_code.co_name else ()
    if module.startswith(_NEVER_DRAW):
        return ()
    if module == "random" or module.startswith("scipy.stats"):
        return (PYTHON,) if module == "random" else (NUMPY,)
    values = [frame.f_globals.get(name) for name in names]
    owners = [getattr(value, "__self__", value) if callable(value) else value for value in values]
    is_generator = (
        owner is random
        or owner is np.random
        or isinstance(owner, random.Random | np.random.RandomState)
        for owner in owners
    )
    return (NUMPY, PYTHON) if "random" in names or any(is_generator) else ()


class Randomness:
    """The global generators, as one job's runs of the user's code find them.

    Attributes:
        used: The generators that the code is known to draw from.
        drawn: Those that the last run did draw from.
        must_repeat: Whether the last run may have drawn from one that was not seeded.
    """

    def __init__(self, devices: Sequence[torch.device], used: Iterable[str] = ()) -> None:
        self.used, self.drawn, self.must_repeat = set(used), set[str](), False
        self._generators = {
            TORCH: _torch_generator(devices),
            NUMPY: _functions_of(np.random),
            PYTHON: _functions_of(random),
        }
        self._watches = False
        self._before_unwatched_run: dict[str, Any] = {}

    @contextmanager
    def seeded(self, seed: int | None, own: Iterable[Any] = ()) -> Iterator[None]:
        """Seeds the generators in use for one run, and finds out whether it drew from another.

        With `None`, the run draws what the user's next call would.

        Args:
            own: Generators that the model or its functions hold. They are always seeded.
        """
        self.must_repeat, self.drawn = False, set()
        with ExitStack() as stack:
            taken: set[str] = set()

            def take(name: str) -> None:
                taken.add(name)
                stack.enter_context(self._borrowed(name, self._generators[name], seed))

            def watch(frame: FrameType, event: str, argument: Any) -> None:
                for name in _named_generators(frame) if event == "call" else ():
                    if name not in taken:
                        take(name)

            for index, generator in enumerate({id(x): x for x in own}.values()):
                mixed = None if seed is None else mix_seed(seed, index)
                stack.enter_context(self._borrowed("own", _functions_of(generator), mixed))
            for name in self.used:
                take(name)
            before = {n: g.state() for n, g in self._generators.items() if n not in taken}
            profiler, watches = sys.getprofile(), self._watches
            try:
                if watches:
                    sys.setprofile(watch)
                yield
            finally:
                if watches:
                    sys.setprofile(profiler)
                else:
                    self._notice(
                        {n: s for n, s in before.items() if self._generators[n].state() != s}
                    )
        self._before_unwatched_run = {} if watches else self._before_unwatched_run

    @contextmanager
    def _borrowed(self, name: str, generator: _Generator, seed: int | None) -> Iterator[None]:
        with GLOBAL_GENERATOR_LOCK:
            before = generator.state()
            if seed is not None:
                generator.seed(seed)
            seeded = generator.state()
            try:
                yield
            finally:
                if generator.state() != seeded:
                    self.drawn.add(name)
                    before = self._before_unwatched_run.pop(name, before)
                generator.restore(before)

    def _notice(self, moved: dict[str, Any]) -> None:
        """Takes the earlier states of the generators that moved although they were not seeded."""
        self.must_repeat = bool(moved)
        if moved and threading.active_count() > 1:
            # Another thread may have drawn. From now on, a generator is seeded only when this
            # thread enters a function that names it.
            self._watches, self._before_unwatched_run = True, moved
            return
        for name, state in moved.items():
            self._generators[name].restore(state)
            self.used.add(name)

    def iterate(self, source: Iterable[Any], seed: int) -> Iterator[Any]:
        """The items of a loader, each under a seed of its own. No step can be repeated."""
        self.used = {TORCH} if threading.active_count() > 1 else set(GENERATORS)
        self._watches, end = threading.active_count() > 1, object()
        items: Iterator[Any] | None = None
        for index in count():
            with self.seeded(mix_seed(seed, index) if index else seed % 2**32):
                items = iter(source) if items is None else items
                item = next(items, end)
            if item is end:
                return
            # Watching is slow, so it goes on only after a generator has moved unexplained.
            self.used, self._watches = self.used | self.drawn, self.must_repeat
            self._before_unwatched_run = {}
            yield item
