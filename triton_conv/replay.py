"""Repeating a call that is a single launch, without running its launcher again.

For one plan, a launcher's decisions follow from the operands' strides and alignment. If all that it
did was launch one kernel on the operands themselves, the next call needs only the new addresses.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triton_conv.kernels import relaunch

MOST_REMEMBERED = 64
Addresses = list[int | None]
Replay = Callable[[Addresses], None]


class Replays:
    """Of one plan. It holds machine code and argument positions, and no tensor."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Replay] = {}
        self._possible = True

    def run(self, operands: Sequence[torch.Tensor | None], launcher: Callable[[], None]) -> None:
        """Do what `launcher` does. Only launches that go through `relaunch.launch` are seen."""
        if not self._possible:
            return launcher()
        key: tuple[Any, ...] = ()
        addresses: Addresses = [None]  # for a kernel's optional tensors
        for tensor in operands:
            addresses.append(address := None if tensor is None else tensor.data_ptr())
            key += (None if tensor is None else tensor.stride(), address and address % 16)
        if replay := self._known.get(key):
            replay(addresses)
        elif (replay := _record(launcher, addresses)) and len(self._known) < MOST_REMEMBERED:
            self._known[key] = replay
        else:
            self._possible = False


def _record(launcher: Callable[[], None], addresses: Addresses) -> Replay | None:
    launches: list[relaunch.Made] = []
    token = relaunch.log.set(launches)
    try:
        launcher()
    finally:
        relaunch.log.reset(token)
    if len(launches) != 1:
        return None
    compiled, programs, used, values = launches[0]
    # Any other address is a temporary's. One that two operands share could mean either.
    if not compiled or any(a is not None and addresses.count(a) != 1 for a in used):
        return None
    run, pick = compiled[(programs, 1, 1)], operator.itemgetter(*map(addresses.index, used))
    return lambda addresses: run(*pick(addresses), *values)
