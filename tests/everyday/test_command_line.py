"""`merge` without a recipe, the page of `--help`, and the commands that are offered for slips."""

import shlex

import pytest
import yaml

from support.awkward import write_adapter, write_model
from support.cli import refused, succeeds
from support.merging import recipe_of, write_recipe
from support.models import assert_same_tensors, load_model, read_tensors
from weightsmith.cli import overview


@pytest.fixture(autouse=True)
def inputs(in_a_scratch_folder):
    write_model("base"), write_model("a", "a"), write_model("b", "b"), write_adapter("lora")


@pytest.mark.parametrize(
    "line, recipe",
    [
        ("a b --method linear", recipe_of("linear", {"a": {}, "b": {}}, weight=1)),
        ("a b --method slerp --param t=[0,0.4]", recipe_of("slerp", {"b": {}}, "a", t=[0, 0.4])),
        (
            "a base+lora --method dare_ties --base base --weight 0.7 --weight 0.2 --param density=.5 --dtype bf16",
            recipe_of("dare_ties", {"a": {"weight": 0.7}, "base+lora": {"weight": 0.2}}, "base", density=0.5)
            | {"dtype": "bfloat16"},
        ),
        (
            "a b --method ties --base base --param density=0.3 --param density=0.6 --param normalize=false",
            recipe_of("ties", {"a": {"density": 0.3}, "b": {"density": 0.6}}, "base", weight=1, normalize=False),
        ),
    ],
)
def test_a_merge_without_a_recipe_saves_the_recipe_that_it_stands_for(line, recipe):
    write_recipe(recipe)
    for name, arguments in {"short": line, "long": "recipe.yml", "again": "short/mergekit_config.yml"}.items():
        succeeds("merge", *arguments.split(), "-o", name, "--no-sync")
        assert_same_tensors(read_tensors(name), read_tensors("short"))
    with open("short/mergekit_config.yml") as short, open("long/mergekit_config.yml") as long:
        assert yaml.safe_load(short) == yaml.safe_load(long)
    load_model("short")


@pytest.mark.parametrize(
    "line, message",
    [
        ("a b", "--method linear"),
        ("a b --base base", "name a method"),
        ("a b --method tise", "Did you mean ties?"),
        ("a b --method ties", "ties needs --base"),
        ("a b --method slerp", "--param t=VALUE"),
        ("a b --method linear --base base", "linear uses no base"),
        ("a b --method ties --base base --param densty=0.5", "Did you mean density?"),
        ("a b --method ties --base base --param density=half", "expected a number"),
        ("a b --method linear --weight 1 --weight 2 --weight 3", "once for each of the 2 models"),
        ("recipe.yml --method ties", "Leave out --method"),
    ],
)
def test_refusals_of_merge(line, message):
    assert message in refused("merge", *line.split(), "-o", "out")


@pytest.mark.parametrize(
    "slip, meant",
    [
        ("merge-adapter base lora -o out", "merge-adapter lora --base base -o out"),
        ("merge-adapter base lora out", "merge-adapter lora --base base -o out"),
        ("merge-adapter base lora", "merge-adapter lora --base base"),
        ("merge-adapter --weight 2 lora base -o a2", "merge-adapter --weight 2 lora --base base -o a2"),
        ("average a b --weight 0.5 0.5 -o out", "average a b --weight 0.5 --weight 0.5 -o out"),
        ("average --weight=2,-1 a b -o out", "average --weight 2 --weight -1 a b -o out"),
        ("edit a --layers 1 0 -o out", "edit a --layers 1 --layers 0 -o out"),
        ("edit a --set top_k=3 do_sample=true -o out", "edit a --set top_k=3 --set do_sample=true -o out"),
    ],
)
def test_a_slip_gets_the_corrected_command_which_works(slip, meant):
    assert shlex.split(refused(*slip.split()).splitlines()[-1]) == ["weightsmith", *meant.split()]
    succeeds(*meant.split(), "--no-sync")


def test_a_model_may_be_named_like_a_number():
    write_model("100", "c")
    succeeds("average", "--weight", 1, "a", "--weight", 2, "100", "-o", "out", "--no-sync")


def test_help_fits_one_screen_and_lists_each_command_under_its_purpose():
    lines = succeeds("--help").out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert [line[10:].split()[0] for line in lines[2:-3]] == overview.COMMANDS.split()
    assert [line[:10].strip() for line in lines[2:-3] if line[0] != " "] == list(overview.GROUPS)
