"""How often the engine reads its inputs, and how many buffers it needs. Bytes are counted; nothing is timed."""

import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml

import weightsmith as ws
from support.cli import refused, succeeds
from support.models import read_files, write_llama
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT32
from weightsmith.operations.methods.blend import Blend
from weightsmith.operations.methods.pruning import prune_at_random, prune_by_magnitude
from weightsmith.operations.methods.selective import sce
from weightsmith.operations.methods.task_vectors import prune_and_vote
from weightsmith.storage.local import LocalFile, open_local_file
from weightsmith.tensors import budget
from weightsmith.tensors.budget import MB, plan_budget
from weightsmith.tensors.caches import Allowance, KeptTensor
from weightsmith.tensors.evaluator import SERIAL, open_evaluator
from weightsmith.tensors.formulas import Call
from weightsmith.tensors.products import multiply_factors
from weightsmith.tensors.statistics import Loaded
from weightsmith.tensors.stored import Stored
from weightsmith.tensors.sums import sum_weighted
from weightsmith.tensors.tensor import TILE
from weightsmith.tensors.views import cast, narrow

SHAPE = (8 * TILE // 1024, 1024)
SIZE = 8 * TILE * 2  # bytes
SCAN = 1 / 8  # the part of a tensor that is read again to place a cut among equal values


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The base and three fine-tunes. All lie between 1 and 2, so that their differences have few bits."""
    generator, folder = np.random.default_rng(0), tmp_path_factory.mktemp("weights")
    base = generator.integers(0x3FA0, 0x3FE0, SHAPE, np.uint16)
    for name in ("base", "a", "b", "c"):
        (base if name == "base" else base + generator.integers(0, 32, SHAPE, np.uint16) - 16).tofile(folder / name)
    return [Stored(BFLOAT16, SHAPE, open_local_file(folder / name), 0) for name in ("base", "a", "b", "c")]


@pytest.fixture
def reads(monkeypatch):
    """The bytes that tensors take from each file, by the file's name."""
    counts, lock, read_bytes = Counter(), threading.Lock(), Stored._read_bytes

    def counted(tensor, start, size, *arguments, **options):
        if isinstance(tensor.source, LocalFile):
            with lock:
                counts[Path(tensor.source.path).name] += size
        return read_bytes(tensor, start, size, *arguments, **options)

    monkeypatch.setattr(Stored, "_read_bytes", counted)
    return counts


def blend(base, models, **shared):
    settings = {"weight": [0.5] * len(models), "density": [0.5] * len(models)}
    return Blend("w", base, models, settings, {"lambda": 1.0, "normalize": True, "rescale": False} | shared, "w")


def ties(base, *models):
    return prune_and_vote(prune_by_magnitude, blend(base, models))


def dare_ties(base, *models):
    return prune_and_vote(prune_at_random, blend(base, models, rescale=True))


def select_and_erase(base, *models):
    return sce(blend(base, models, select_topk=0.5))


def chain(merge, length, base, *models):
    result = models[0]
    for step in range(length):
        result = merge(base, result, models[1 + step % 2])
    return result


def write(tensor, evaluator):
    return b"".join(data for _, data in evaluator.stream_bytes({"w": tensor}))


@pytest.fixture
def nothing_kept(monkeypatch):
    monkeypatch.setattr(budget, "KEPT_BY_DEFAULT", 0)


@pytest.mark.usefixtures("nothing_kept")
@pytest.mark.parametrize(
    ("merge", "models", "passes"),
    [(ties, 2, 2 + 2 * SCAN), (ties, 3, 2 + 3 * SCAN), (dare_ties, 3, 2), (select_and_erase, 2, 4 + SCAN)],
)
def test_the_models_share_each_pass_over_the_base(weights, reads, merge, models, passes):
    with open_evaluator(2) as evaluator:
        write(merge(*weights[: 1 + models]), evaluator)
    assert 2 <= reads["base"] / SIZE <= passes


@pytest.mark.parametrize("merge", [ties, dare_ties, select_and_erase])
def test_with_room_for_a_tensor_its_inputs_are_read_once(weights, reads, merge):
    with open_evaluator(2, memory=1000 * MB) as evaluator:
        write(merge(*weights), evaluator)
        assert evaluator.workers.allowance.take(evaluator.workers.budget.kept)  # all of it came back
    assert max(reads.values()) <= 1.13 * SIZE  # two threads may begin the same chunk at once


def test_reading_a_tensor_shares_its_inputs_too(weights, reads):
    merged = dare_ties(*weights)
    merged.read((slice(1),))
    reads.clear()
    merged.read((slice(512),))
    assert set(reads.values()) == {512 * 1024 * 2}


def test_a_statistic_outlives_its_file(weights, reads):
    merged = ties(*weights[:3])
    for start in range(0, SHAPE[0], SHAPE[0] // 4):
        write(narrow(merged, 0, start, start + SHAPE[0] // 4), SERIAL)
    assert reads["base"] / SIZE <= 2 + 2 * SCAN


@pytest.mark.usefixtures("nothing_kept")
@pytest.mark.parametrize("merge", [ties, dare_ties])
def test_each_merge_of_a_chain_is_computed_once(weights, monkeypatch, merge):
    elected, call = [], Call.__call__

    def counted(self, box, evaluator):
        values = call(self, box, evaluator)
        elected.append(values.size if self.function.__name__ == "sum_by_consensus" else 0)
        return values

    monkeypatch.setattr(Call, "__call__", counted)
    small = [narrow(tensor, 0, 0, 2048) for tensor in weights]
    with open_evaluator(2) as evaluator:
        written = write(chain(merge, 6, *small), evaluator)
    assert sum(elected) == 6 * small[0].size
    assert written == chain(merge, 6, *small).read().tobytes()  # which keeps nothing


def test_a_chain_goes_on_without_room_on_the_disk(weights, nothing_kept, monkeypatch):
    small = [narrow(tensor, 0, 0, 1500) for tensor in weights]
    expected = write(chain(ties, 3, *small), SERIAL)
    monkeypatch.setattr("tempfile.tempdir", "absent")
    assert write(chain(ties, 3, *small), SERIAL) == expected


def test_buffers_do_not_grow_with_the_number_of_models(weights):
    peaks = {}
    for count in (4, 50):
        models = [Stored(BFLOAT16, (4096, 1024), weights[0].source, 4096 * number) for number in range(count)]
        with open_evaluator(8) as evaluator:
            for _ in evaluator.stream_bytes(
                {str(n): sum_weighted([(1 / count, m) for m in models], BFLOAT16) for n in range(4)}
            ):
                pass
            peaks[count] = evaluator.workers.buffers.peak
    assert 0 < peaks[50] <= 8 * budget.PER_THREAD + budget.READERS * budget.PER_READER
    assert peaks[50] <= 3 * peaks[4]


@pytest.mark.parametrize("merge", [ties, dare_ties])
@pytest.mark.parametrize(("threads", "memory"), [(1, 220), (2, 300), (8, 400)])
def test_buffers_stay_within_the_budget(weights, merge, threads, memory):
    with open_evaluator(threads, memory=memory * MB) as evaluator:
        for _ in evaluator.stream_bytes({str(number): merge(*weights[:3]) for number in range(3)}):
            pass
        assert 0 < evaluator.workers.buffers.peak <= memory * MB - budget.PROGRAM


@pytest.mark.parametrize("merge", [ties, dare_ties, select_and_erase])
def test_the_bytes_depend_on_neither_threads_nor_memory(weights, merge):
    small = [narrow(tensor, 0, 100, 3000) for tensor in weights]
    results = {merge(*small).read().tobytes()}
    for threads, memory in [(1, 1), (3, 300), (8, 2000)]:
        with open_evaluator(threads, memory=memory * MB) as evaluator:
            results.add(write(merge(*small), evaluator))
    assert len(results) == 1


def test_a_kept_result_is_computed_in_the_same_boxes_whatever_is_kept(weights):
    """A matrix product's last bits depend on its box."""
    asked, tensor = [], weights[0]
    for allowance in (0, SIZE):
        kept = KeptTensor(cast(tensor, FLOAT32), Allowance(allowance), False, None)
        for rows in (slice(0, 10), slice(10, 1030)):
            kept.fetch((rows, slice(0, 1024)), lambda box: asked.append(box[0]) or tensor.read(box))
    assert {(rows.start, rows.stop) for rows in asked} == {(0, 1024), (1024, 2048)}


def test_tiles_that_outlast_a_failure_compute_no_statistic_again(weights, monkeypatch):
    computed, compute = [], Loaded.compute
    monkeypatch.setattr(Loaded, "compute", lambda *arguments: computed.append(1) or compute(*arguments))
    product = multiply_factors(narrow(weights[0], 1, 0, 4), narrow(weights[1], 0, 0, 4))
    with open_evaluator(1) as evaluator:
        next(stream := evaluator.stream_bytes({"w": product}))
        stream.close()
        evaluator.workers.submit(product.read).result()
    assert len(computed) == 2 and not product.left.is_known


def test_every_core_is_used_as_far_as_the_memory_allows(monkeypatch):
    monkeypatch.setattr(budget, "count_cores", lambda: 64)
    assert plan_budget(None, None).threads == plan_budget(None, 4000 * MB).threads == 64
    plans = {memory: plan_budget(None, memory * MB) for memory in range(220, 2500, 37)}
    assert all(plan.total == memory * MB for memory, plan in plans.items())
    assert [plan.threads for plan in plans.values()] == sorted(plan.threads for plan in plans.values())


def test_the_memory_option():
    for seed, name in enumerate(("base", "a", "b")):
        write_llama(name, seed)
    settings = {"merge_method": "ties", "base_model": "base", "parameters": {"weight": 0.5, "density": 0.5}}
    Path("ties.yml").write_text(yaml.safe_dump(settings | {"models": [{"model": "a"}, {"model": "b"}]}))
    job = "merge", "ties.yml", "--max-shard-size", "4kB"
    assert "one thread needs" in succeeds(*job, "-o", "least", "--memory", "10MB").err
    assert "of the 16 threads" in succeeds(*job, "-o", "some", "--memory", "400MB", "--threads", "16").err
    succeeds(*job, "-o", "most", "--memory", "4GiB", "--threads", "16")
    assert read_files("least") == read_files("some") == read_files("most")
    assert "as a size" in refused(*job, "-o", "out", "--memory", "plenty")
    assert ws.diff("least", "most", memory="250MB").same


def test_several_files_are_in_progress_at_once_and_the_caller_hears_of_all():
    write_llama("a")
    callers = set()
    ws.open("a").save("one", max_shard_size="4kB", threads=1)
    ws.open("a").save("many", max_shard_size="4kB", threads=16, progress=lambda *_: callers.add(threading.get_ident()))
    assert read_files("one") == read_files("many") and callers == {threading.get_ident()}


def test_a_failure_stops_all_the_files_in_progress():
    def interrupt(*_):
        raise KeyboardInterrupt

    write_llama("a")
    with pytest.raises(KeyboardInterrupt):
        ws.open("a").save("out", max_shard_size="4kB", threads=16, progress=interrupt)
    assert [path.name for path in Path().iterdir()] == ["a"]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("weightsmith-file")]
