import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import weightsmith as ws
from support import FIXTURES, SMOL_BASE, SMOL_CHAT, deltas
from support.cli import refused, succeeds
from support.jobs import interrupted_at, without_record
from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    QUERY,
    TEMPLATE,
    assert_same_tensors,
    edit_json,
    load_model,
    read_files,
    read_tensors,
    reshard,
    write_llama,
    write_tensors,
)
from weightsmith.api.model import to_model, to_stored_checkpoint
from weightsmith.operations.delta import exact

V1 = FIXTURES / "delta" / "v1"
DELTA = Path("delta/delta.wsdelta")
APPLY = ("delta", "apply", "base", "delta", "-o", "out")
DTYPES = [torch.bfloat16, torch.half, torch.float, torch.double, torch.float8_e5m2, torch.int8, torch.int, torch.long]


def side_files(folder):
    return {n: data for n, data in without_record(read_files(folder)).items() if "safetensors" not in n}


def round_trip(*options):
    succeeds("delta", "make", "base", "target", "-o", "delta", *options)
    outcome = succeeds(*APPLY)
    assert_same_tensors(read_tensors("out"), read_tensors("target"))
    assert side_files("out") == side_files("target")
    return outcome


@pytest.fixture
def pair():
    write_llama("base", 0, dtype=torch.bfloat16)
    write_llama("target", 1, dtype=torch.bfloat16, template=TEMPLATE)


@pytest.fixture
def made(pair):
    succeeds("delta", "make", "base", "target", "-o", "delta")


def test_the_version_1_file_still_applies():
    succeeds("delta", "apply", V1 / "base.safetensors", V1 / "delta.wsdelta", "-o", "out")
    expected = deltas.stored(V1 / "target/model.safetensors"), side_files(V1 / "target")
    assert (deltas.stored("out/model.safetensors"), side_files("out")) == expected
    assert deltas.restore(deltas.stored(V1 / "base.safetensors"), V1 / "delta.wsdelta") == expected


@st.composite
def tensor_pairs(draw):
    shapes = st.lists(st.integers(0, 7), min_size=(axes := draw(st.integers(0, 3))), max_size=axes)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def patterns(dtype, shape):
        data = torch.randint(256, (int(np.prod(shape)), dtype.itemsize), dtype=torch.uint8, generator=generator)
        extremes = torch.tensor([0, 1, 0x7F, 0x80, 0xFF], dtype=torch.uint8)[data.long() % 5]  # zeros, NaNs, ends
        return (extremes if draw(st.booleans()) else data).view(dtype).reshape(shape)

    base = patterns(draw(st.sampled_from(DTYPES)), draw(shapes))
    dtype = draw(st.just(base.dtype) | st.sampled_from(DTYPES[:5]))
    return base, draw(st.sampled_from([patterns(dtype, draw(st.just(base.shape) | shapes)), base]))


@settings(max_examples=60)
@given(st.lists(tensor_pairs(), min_size=1, max_size=5), st.sampled_from([1, 5, 16, 1 << 19]))
def test_any_bit_patterns_come_back(pairs, chunk_elements):
    for side, folder in enumerate(("base", "target")):
        write_tensors(folder, {f"t{i}": pair[side] for i, pair in enumerate(pairs)} | {"shared": torch.ones(1)})
    delta = exact.make(to_stored_checkpoint("base"), to_stored_checkpoint("target"), chunk_elements)
    to_model(delta).save("delta", overwrite=True, sync=False)
    ws.apply_delta("base", "delta").save("out", overwrite=True, sync=False)
    expected = deltas.stored("target/model.safetensors")
    assert deltas.stored("out/model.safetensors") == expected
    assert deltas.restore(deltas.stored("base/model.safetensors"), DELTA)[0] == expected


@pytest.mark.parametrize(("dtype", "infinity"), [(torch.bfloat16, 0x7F80), (torch.half, 0x7C00)])
@pytest.mark.parametrize("wide", [torch.float, torch.double])
def test_predictions_are_rounded_once_to_nearest_even(dtype, infinity, wide):
    """Published deltas depend on this. A change would still round-trip, since both directions share it."""
    patterns = torch.arange(infinity, dtype=torch.int16)
    values, below = patterns.view(dtype).double(), patterns[:-1]
    halves = ((values[:-1] + values[1:]) / 2).to(wide)
    base = torch.cat([halves.nextafter(0 * halves), halves, halves.nextafter(2 * halves)])
    write_tensors("base", {"w": base})
    write_tensors("target", {"w": torch.cat([below, below + below % 2, below + 1]).view(dtype)})
    ws.make_delta("base", "target").save("delta")
    assert deltas.split(DELTA)[0] == [b""]


def test_large_noise_fits_the_promised_size_whatever_the_threads():
    generator = torch.Generator().manual_seed(0)
    for folder in ("base", "target"):
        write_tensors(folder, {"w": torch.randint(-(2**15), 2**15, (1100, 1000), generator=generator).short()})
    round_trip("--threads", 3)
    ws.make_delta("base", "target").save("again", threads=1)
    assert Path("again/delta.wsdelta").read_bytes() == DELTA.read_bytes()
    assert DELTA.stat().st_size <= ws.make_delta("base", "target").save("dry", dry_run=True).size


def test_added_removed_and_resized_tensors_are_listed():
    write_llama("base", 0, extra={"old.weight": torch.ones(3)})
    write_llama("target", 1, added=["<pad>"], extra={"new.weight": torch.ones(3)})
    lines = round_trip().out.splitlines()
    for rule, name in (("whole in the delta", "new.weight"), ("left out", "old.weight"), ("another size", EMBEDDING)):
        assert any(rule in line and name in line for line in lines)


def test_stored_bytes_are_not_cleaned_up():
    quantised = {"quantization_config": {"quant_method": "gptq"}, "dtype": "float16"}
    for seed, folder in enumerate(("base", "target")):
        tensors = write_llama(folder, seed, config=quantised, extra={"x.qweight": torch.full((4,), seed)})
    write_tensors("target", {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()})
    Path("target/generation_config.json").write_bytes(b"\xef\xbb\xbf{ }\r\n")
    assert "whole in the delta" not in round_trip().out
    with pytest.raises(ws.WeightsmithError, match="gptq"):  # what feeds another operation is cleaned as usual
        (2 * ws.apply_delta("base", "delta")).save("doubled")


def test_unchanged_tensors_cost_next_to_nothing():
    tensors = {f"w{i}": torch.randn(1000, 600) for i in range(3)}
    write_tensors("base", tensors)
    tensors["w1"][5, 5] += 1
    write_tensors("target", tensors)
    summary = succeeds("delta", "make", "base", "target", "-o", "delta", "--dry-run").out
    assert "at most 7.3 MB" in summary and "3 tensors, stored as differences" in summary
    assert "1 computed, 2 copied" in round_trip().out
    assert DELTA.stat().st_size < 2000


def test_any_sharding_and_container_of_the_base_will_do():
    tensors = write_llama("base", 0, tied=True)
    shutil.copytree("base", "pickled", ignore=shutil.ignore_patterns("model.*"))
    transposed = tensors[QUERY].T.contiguous().T
    torch.save(tensors | {HEAD: tensors[EMBEDDING], QUERY: transposed}, "pickled/pytorch_model.bin")
    reshard("base", 3)
    expected = write_llama("target", 1)
    succeeds("delta", "make", "pickled", "target", "-o", "delta")
    succeeds(*APPLY)
    assert_same_tensors(read_tensors("out"), expected)
    load_model("out")


def test_shared_storage_is_stored_once(pair):
    tensors = read_tensors("target")
    Path("target/model.safetensors").unlink()
    torch.save(tensors := tensors | {HEAD: tensors[EMBEDDING]}, "target/pytorch_model.bin")
    succeeds("delta", "make", "base", "target", "-o", "delta")
    assert [HEAD, EMBEDDING] in [entry["names"] for entry in deltas.split(DELTA)[2]["tensors"]]
    succeeds(*APPLY)
    assert_same_tensors(read_tensors("out"), tensors)


def test_parts_must_be_complete_and_of_one_delta(pair):
    round_trip("--max-shard-size", "3kB")
    shutil.rmtree("out")
    write_llama("target", 2, dtype=torch.bfloat16, template=TEMPLATE)
    succeeds("delta", "make", "base", "target", "-o", "later", "--max-shard-size", "3kB")
    last = max(Path("delta").glob("*.wsdelta"))
    shutil.copy(Path("later", last.name), last)
    assert "mixes the parts" in refused(*APPLY)
    last.rename("alone.wsdelta")
    assert "Finish the download" in refused(*APPLY)
    assert "each of the" in refused("delta", "apply", "base", "alone.wsdelta", "-o", "out")


@pytest.mark.parametrize("job", [lambda: ws.make_delta("base", "target"), lambda: ws.apply_delta("base", "delta")])
def test_an_interrupted_run_resumes(made, job):
    job().save("plain", max_shard_size="3kB")
    with pytest.raises(KeyboardInterrupt):
        job().save("out", max_shard_size="3kB", resume=True, progress=interrupted_at(0.4))
    counts = []
    job().save("out", max_shard_size="3kB", resume=True, progress=lambda done, _: counts.append(done))
    assert counts[0] > 2000 and read_files("out") == read_files("plain")


def test_a_paddle_model_comes_back_as_one(pair):
    for folder in ("base", "target"):
        ws.convert(folder, to="paddle").save(folder + "-paddle")
    ws.make_delta("base-paddle", "target-paddle").save("delta")
    ws.apply_delta("base-paddle", "delta").save("out")
    assert without_record(read_files("out")) == without_record(read_files("target-paddle"))


def test_it_is_a_lazy_checkpoint(made):
    delta, expected = ws.open("delta"), read_tensors("target")
    assert (delta.kind, delta.config) == ("exact delta", ws.open("target").config)
    assert {name: t.shape for name, t in delta.items()} == {name: t.shape for name, t in expected.items()}
    small_chunks = to_model(exact.make(to_stored_checkpoint("base"), to_stored_checkpoint("target"), 7))
    for source in (delta, small_chunks):
        tensor = pickle.loads(pickle.dumps(ws.apply_delta("base", source)[QUERY]))
        values = tensor.read((slice(3, 9), slice(5, 15)), np.float32)
        assert np.array_equal(values, expected[QUERY][3:9, 5:15].float().numpy())
    delta.save("copy")
    assert Path("copy/delta.wsdelta").read_bytes() == DELTA.read_bytes()


def test_the_target_may_be_computed(pair):
    grown = ws.resize_vocab(0.5 * ws.open("base") + 0.5 * ws.open("target"), add_tokens=["<new>"])
    grown.save("expected")
    ws.make_delta("base", grown).save("delta")
    succeeds(*APPLY)
    assert_same_tensors(read_tensors("out"), read_tensors("expected"))


def test_a_wrong_base_is_named(made):
    tensors = read_tensors("base")
    tensors[NORM].view(torch.int16)[-1] ^= 1
    write_tensors("base", tensors)
    assert f"base is not the base of delta: {NORM} has other values" in refused(*APPLY)
    write_tensors("base", {name: tensor.half() for name, tensor in tensors.items() if name != QUERY})
    message = refused(*APPLY)
    assert f"lacks {QUERY}" in message and "float16 [8, 16] instead of bfloat16" in message
    assert "already has the values" in refused("delta", "apply", "target", "delta", "-o", "out")
    assert "swapped" in refused("delta", "apply", "delta", "base", "-o", "out")


def test_any_flipped_bit_or_cut_is_refused():
    for seed, folder in enumerate(("base", "target")):
        write_tensors(folder, {"w": torch.full((9,), seed / 3), "same": torch.ones(2)})
        Path(folder, "config.json").write_text("{}")
    ws.make_delta("base", "target").save("delta")
    data = DELTA.read_bytes()
    flips = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data))]
    for broken in (*flips, *(data[:at] for at in range(0, len(data), 7)), data + b"\0", data[:20] + data[21:]):
        DELTA.write_bytes(broken)
        with pytest.raises(ws.WeightsmithError, match=r"delta\.wsdelta"):
            model = ws.apply_delta("base", "delta")
            _ = model.config, [tensor.read() for tensor in model.values()]
    for broken, cause in ((flips[30], "damaged"), (data[:-100], "cut short"), (b"version https://git-lfs", "LFS")):
        DELTA.write_bytes(broken)
        assert cause in refused(*APPLY)


@pytest.mark.parametrize(
    "name",
    [
        *("../x.txt", "a/../../x", "..\\x", "C:x", "a//b", "", ".git/config", "GIT~1/config", "nul.txt", "a\x1b[0m"),
        *("model.safetensors", "MODEL.safetensors.", "model.safetensors.index.json", "weightsmith.json"),
        *("Config.json", "config.json", "config.json/x", "{scratch}/x"),
    ],
)
def test_side_files_stay_inside_the_output_and_replace_nothing(made, name, tmp_path):
    payloads, rows, index = deltas.split(DELTA)
    index["files"][-1]["name"] = name.format(scratch=tmp_path)
    deltas.join(DELTA, payloads, rows, index)
    assert "not safe to write" in refused(*APPLY)


@pytest.mark.parametrize(
    "change",
    [
        lambda payloads, index: index.update(chunk_elements=2**40),
        lambda payloads, index: index.update(layout="os"),
        lambda payloads, index: index.update(parts=2**39),
        lambda payloads, index: index["tensors"][0].update(shape=[2**20, 2**20]),
        lambda payloads, index: index["tensors"][0].update(dtype="F4"),
        lambda payloads, index: index["tensors"][0].update(names=[NORM]),
        lambda payloads, index: index["tensors"][0]["base"].update(shape=[128]),
        lambda payloads, index: index["tensors"].pop(),
        lambda payloads, index: index["files"][-1].update(size=5),
        lambda payloads, index: payloads.__setitem__(0, zstandard.compress(bytes(1 << 22))),
        lambda payloads, index: payloads.__setitem__(0, zstandard.compress(bytes(256))),
        lambda payloads, index: payloads.__setitem__(0, b"not zstd"),
    ],
)
def test_a_well_sealed_but_invalid_delta_is_refused(made, change):
    payloads, rows, index = deltas.split(DELTA)
    change(payloads, index)
    deltas.join(DELTA, payloads, rows, index)
    assert "delta" in refused(*APPLY)


def test_a_later_version_asks_for_an_upgrade(made):
    DELTA.write_bytes(DELTA.read_bytes().replace(b"WSDELTA\1", b"WSDELTA\3", 1))
    assert "version 3. Upgrade" in refused(*APPLY)


def test_misuse_is_explained(made):
    assert "delta apply" in refused("calc", "b + d", "b=base", "d=delta", "-o", "out")
    assert "exact delta, but a model" in refused("delta", "make", "base", "delta", "-o", "out")
    assert "keeps the target's dtypes" in refused("delta", "make", "base", "target", "-o", "out", "--dtype", "fp16")
    with pytest.raises(ws.WeightsmithError, match="keeps the target's dtypes"):
        ws.make_delta("base", "target").save("out", dtype="float16")
    assert "is the input" in refused("delta", "apply", "base", "delta", "-o", "base", "--overwrite")
    write_tensors("other", {"w": torch.ones(1)})
    assert "shares no tensor" in refused("delta", "make", "other", "target", "-o", "out")


def test_a_delta_in_the_folder_of_its_base(made):
    DELTA.rename("base/download")
    shutil.copy("base/download", "base/delta.wsdelta")
    edit_json("base/config.json", note="side files of the base play no part")
    succeeds("delta", "apply", "base", "base/download", "-o", "out", "--dtype", "float32")
    assert_same_tensors(read_tensors("out"), {name: t.float() for name, t in read_tensors("target").items()})


@pytest.mark.hub
@pytest.mark.usefixtures("chat_model_is_served")
def test_smollm2_takes_at_most_47_percent():
    report = ws.make_delta(SMOL_BASE, SMOL_CHAT).save("delta", sync=False)
    ws.apply_delta(SMOL_BASE, "delta").save("out", sync=False)
    chat = to_stored_checkpoint(SMOL_CHAT).history.path
    assert report.size <= 0.47 * (chat / "model.safetensors").stat().st_size
    assert_same_tensors(read_tensors("out"), read_tensors(chat / "model.safetensors"))
    assert all(data == (chat / name).read_bytes() for name, data in side_files("out").items())
