"""Collectives that any rank can start, whatever the others are doing.

Ranks may have unequal numbers of batches, and take other branches through the model. So before each
collective they tell each other what they need, and then all serve every request, in the order of
the ranks. Equal requests are served once. A rank that has finished goes on serving until all have.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from camber.base.errors import CamberError
from camber.runtime import ranks
from camber.runtime.shards.layout import Sharding

_REQUEST_BYTES = 2048


class _Request(NamedTuple):
    """`action` is a method of `Exchange`, and `number` that of an account or of an offer."""

    action: str
    number: int
    key: Hashable
    form: tuple[Any, ...] = ()


class Exchange:
    """What the ranks of a sharded model offer each other, and the sums that they collect.

    All ranks must make the same offers and open the same accounts, in the same order.

    Attributes:
        is_busy: Whether it is serving a request, whose operations are not the model's.
    """

    def __init__(self, shardings: Mapping[str, Sharding], group: Any, device: torch.device) -> None:
        self._shardings, self._group, self._device = shardings, group, device
        self._numbers, self.is_busy = count(), False
        self._offers: dict[int, Callable[[Any], Any]] = {}
        self._accounts: dict[int, dict[Any, Tensor]] = defaultdict(dict)

    @contextmanager
    def offering(self, look_up: Callable[[Any], Any]) -> Iterator[int]:
        """Gives the number under which others can `gather` or `fetch` what this returns."""
        self._offers[number := next(self._numbers)] = look_up
        try:
            yield number
        finally:
            del self._offers[number]

    def open_account(self) -> int:
        return next(self._numbers)

    def withdraw(self, account: int) -> dict[Any, Tensor]:
        """This rank's part of the sums, which are complete once the ranks have settled."""
        return self._accounts.pop(account, {})

    def gather(self, offer: int, name: str) -> Tensor:
        """The whole tensor, of which each rank offers its shard under a parameter's name."""
        return self._ask(_Request("_gather", offer, name))

    def fetch(self, offer: int, key: Hashable, owner: int) -> Any:
        """An object that one rank offers."""
        if owner == ranks.rank(self._group):
            return self._offers[offer](key)
        return self._ask(_Request("_fetch", offer, key, (owner,)))

    def scatter(self, account: int, name: str, term: Tensor, key: Hashable = None) -> None:
        """Adds to a sum that is sharded like a parameter. Its default key is that name."""
        self._ask(_Request("_scatter", account, key or name, (term.dtype, name)), term)

    def send(self, account: int, key: Hashable, term: Tensor, owner: int) -> None:
        """Adds to a sum that one rank holds."""
        self._ask(_Request("_send", account, key, (term.dtype, tuple(term.shape), owner)), term)

    def settle(self) -> None:
        """Serves the others until all ranks have called this."""
        while self._round(None, None)[0]:
            pass

    def discard_sums(self) -> None:
        self._accounts.clear()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Sets `is_busy`."""
        before, self.is_busy = self.is_busy, True
        try:
            with torch.no_grad():
                yield
        finally:
            self.is_busy = before

    def _ask(self, request: _Request, term: Tensor | None = None) -> Any:
        return self._round(request, term)[1]

    def _round(self, own: _Request | None, term: Tensor | None) -> tuple[bool, Any]:
        """Whether any rank had a request, and the answer to this rank's."""
        answer = None
        with self.unobserved(), ranks.communicating():
            requests = dict.fromkeys(filter(None, self._announce(own)))
            for request in requests:
                result = getattr(self, request.action)(request, term if request == own else None)
                answer = result if request == own else answer
        return bool(requests), answer

    def _announce(self, own: _Request | None) -> list[_Request | None]:
        """The requests of all ranks. They travel in one collective, as they are short."""
        text = pickle.dumps(own)
        if len(text) > _REQUEST_BYTES:
            raise CamberError(f"A parameter's name is too long for a sharded model: {own}")
        sent = torch.frombuffer(bytearray(text.ljust(_REQUEST_BYTES)), dtype=torch.uint8)
        received = [torch.empty_like(sent, device=self._device) for _ in range(self._group.size())]
        dist.all_gather(received, sent.to(self._device), self._group)
        return [pickle.loads(row.cpu().numpy().tobytes()) for row in received]

    def _gather(self, request: Any, term: None) -> Tensor:
        shard = self._offers[request.number](request.key)
        return self._shardings[request.key].gather(shard.to(self._device))

    def _fetch(self, request: _Request, term: None) -> Any:
        (owner,), file = request.form, io.BytesIO()
        if owner == ranks.rank(self._group):
            torch.save(self._offers[request.number](request.key), file)
        carrier = [file.getvalue()]
        dist.broadcast_object_list(carrier, group=self._group, group_src=owner)
        return torch.load(io.BytesIO(carrier[0]), self._device, weights_only=False)

    def _scatter(self, request: _Request, term: Tensor | None) -> None:
        dtype, sharding = request.form[0], self._shardings[request.form[1]]
        self._add(request, sharding.scatter(self._term(term, dtype, sharding.shape)))

    def _send(self, request: _Request, term: Tensor | None) -> None:
        dtype, shape, owner = request.form
        total = self._term(term, dtype, shape).clone(memory_format=torch.contiguous_format)
        dist.reduce(total, group=self._group, group_dst=owner)
        if owner == ranks.rank(self._group):
            self._add(request, total)

    def _term(self, term: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device) if term is None else term

    def _add(self, request: _Request, term: Tensor) -> None:
        sums = self._accounts[request.number]
        # A shard may be a view of the whole sum.
        sums[request.key] = sums[request.key].add_(term) if request.key in sums else term.clone()
