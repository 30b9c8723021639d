"""Run a search with a scorer that does nothing, and print the mean seconds and CPU seconds from trial to trial.

usage: python -m benchmarks.search_trial RECIPE PARAMETER
"""

import sys
import time

import weightsmith as ws

TRIALS = 3  # that are timed, after one more

recipe, parameter = sys.argv[1:]
clocks = []


def note_the_time(model, tokenizer):
    clocks.append((time.perf_counter(), time.process_time()))
    return len(clocks) % 2


vary = {parameter: (0.3, 0.7)}
found = ws.search(recipe, vary=vary, scorer=note_the_time, trials=TRIALS + 1, sampler="random", run_dtype="bfloat16")
assert all(trial.computed for trial in found.trials)
print(*((last - first) / TRIALS for first, last in zip(clocks[-TRIALS - 1], clocks[-1], strict=True)))
