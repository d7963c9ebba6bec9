"""A reader's solution on the GPU, beside ours."""

from collections.abc import Iterator

import torch

from triton_conv.bench import timing
from triton_conv.cli.exercise.catalogue import Exercise
from triton_conv.cli.exercise.trial import Trial
from triton_conv.testing import source


def race(exercise: Exercise, text: str) -> Iterator[str]:
    """A child's job: one line with the two times, or two lines that say what is wrong."""
    trial, times = Trial.of(exercise, exercise.layers[-1], "cuda"), []
    where = f"On {trial.case.problem.key}, {torch.cuda.get_device_name()}:"
    for version, name in ((text, source.FILE), (exercise.solution, "solution.py")):
        call, result = trial.bound(source.load(version, name).run)
        call()
        if not trial.passes(result):
            yield from (where, "The result is wrong, which the small shapes did not show.")
            return
        times.append(timing.measure(call).ms)
    yield f"{where} yours takes {times[0]:.3f} ms, the solution {times[1]:.3f} ms."
