import pytest

from weightsmith.cli.legacy import translate_old_flags


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("merge r.yml out --out-shard-size 1B --lazy-unpickle", "merge r.yml out --max-shard-size 1GB"),
        ("merge r.yml out --out-shard-size=500M --cuda", "merge --device gpu r.yml out --max-shard-size 500M"),
        ("extract-adapter --model t --base-model b --lazy-unpickle", "extract-adapter t --base b"),
        ("delta apply --delta d --target t --low-cpu-mem --base b", "delta apply b --output t d"),
        ("merge-adapter --peft_model_path a --base_model_path b", "merge-adapter a --base b"),
        ("convert --model_name_or_path m --mp_world_size 2", "convert m --to deepspeed --pp 2"),
        ("calc a a=--cuda", "calc a a=--cuda"),
    ],
)
def test_translation(old, new):
    assert translate_old_flags(old.split()) == new.split()


def test_two_old_switches_both_count():
    arguments = translate_old_flags(["merge", "recipe.yml", "out", "--cuda", "-vv"])
    assert arguments == ["merge", "--device", "gpu", "--verbose", "recipe.yml", "out"]
