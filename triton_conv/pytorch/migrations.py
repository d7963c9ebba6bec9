"""Names that a version 1 pickle of `Prepared` mentions, and that the package no longer has.

That version stored its whole plan, down to the rung's functions. Pickle must find every such name,
although only the tensors, the problem, the rung's name and the config are used.
"""

import importlib
import importlib.util
import sys
import types

NAMES = {
    "plan": "Plan Settings",
    "replay": "Replays",
    "costs": "direct_steps tensor_core fft fft_steps",
    "registry": "_fp32_only _one_row_fits _one_tile_fits",
    "autotune.model": "tensor_core gemm_shared fft fft_shared",
    "autotune.spaces": "Space _default_tensor_core_config _tensor_core_misfit"
    " _default_fft_config _fft_misfit",
}


class Retired:
    """It keeps the attributes that pickle gives it, and does nothing."""

    def __new__(cls, *fields: object) -> "Retired":
        return super().__new__(cls)


def let_pickle_find_them() -> None:
    for suffix, names in NAMES.items():
        name = f"triton_conv.{suffix}"
        if name not in sys.modules and not importlib.util.find_spec(name):
            sys.modules[name] = types.ModuleType(name)
        for attribute in names.split():
            vars(importlib.import_module(name)).setdefault(attribute, Retired)
