"""A reader's solution on the GPU, beside ours: python -m triton_conv.practice.race NAME FILE"""

import sys
from pathlib import Path

import torch
import triton

from triton_conv.bench import timing
from triton_conv.practice import trial
from triton_conv.practice.catalogue import EXERCISES, Exercise


def race(exercise: Exercise, source: str, name: str) -> tuple[bool, str]:
    """Whether it is right on the large shape too, and a line to print."""
    attempt, times = trial.Trial.of(exercise, exercise.layers[-1], "cuda"), []
    where = f"On {attempt.case.problem.key}, {torch.cuda.get_device_name()}"
    for text, file in ((source, name), (exercise.solution, "solution.py")):
        call, result = attempt.bound(trial.load(text, file))
        try:
            call()
        except triton.TritonError as error:
            return False, f"{where}: the interpreter allows what the compiler does not:\n{error}"
        if not attempt.passes(result):
            return False, f"{where}: {file} is wrong, which the small shapes did not show."
        times.append(timing.measure(call).ms)
    return True, f"{where}: yours takes {times[0]:.3f} ms, the solution {times[1]:.3f} ms."


if __name__ == "__main__":
    right, line = race(EXERCISES[sys.argv[1]], trial.read(Path(sys.argv[2])), sys.argv[2])
    print(line)
    sys.exit(not right)
