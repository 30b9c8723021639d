"""When the evaluator computes and releases statistics, and what it counts."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from weightsmith.kernels.dtypes import BFLOAT16, FLOAT32
from weightsmith.tensors.evaluator import SERIAL, Rounding, open_evaluator
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.statistics import Broadcast, are_equal
from weightsmith.tensors.stored import constant
from weightsmith.tensors.sums import Change, add_changes


@dataclass(frozen=True, eq=False)
class Logged(Statistic):
    value: int
    log: list

    def compute(self, evaluator):
        self.log.append(f"compute {self.value}")
        return np.array([self.value])

    def release(self):
        self.log.append(f"release {self.value}")
        super().release()


def test_a_statistic_lives_from_its_first_tensor_to_its_last():
    log = []
    one, two = (Broadcast(FLOAT32, (3,), Logged(value, log)) for value in (1, 2))
    for name, _ in SERIAL.stream_bytes({"a": one, "b": two, "c": one}):
        log.append(name)
    assert log == ["compute 1", "a", "compute 2", "release 2", "b", "release 1", "c"]


def test_a_comparison_that_stops_early_releases_its_statistics():
    log = []
    assert not are_equal(*(Broadcast(FLOAT32, (1 << 22,), Logged(value, log)) for value in (1, 2)))
    assert sorted(log) == ["compute 1", "compute 2", "release 1", "release 2"]


def test_rounding_is_counted_alike_on_any_number_of_threads():
    start, update = (np.random.default_rng(0).normal(size=(2, 5000)) * [[1], [0.002]]).astype(BFLOAT16)
    tensor = add_changes(constant(start), [Change(1, constant(update))])
    counts = {1: Rounding(), 4: Rounding()}
    for threads, rounding in counts.items():
        with open_evaluator(threads) as evaluator:
            counting = replace(evaluator, rounding=rounding)
            list(counting.map_tiles(lambda _, box, worker: tensor.read(box, None, worker), {"w": [tensor]}, 100))
    error = tensor.read().astype(float) - start.astype(float) - update.astype(float)
    assert counts[1] == counts[4]
    assert counts[1].update == pytest.approx(np.square(update.astype(float)).sum(), rel=1e-3)
    assert counts[1].error == pytest.approx(np.square(error).sum(), rel=1e-3)
