from support.cli import refused, succeeds
from support.merging import write_family
from support.models import assert_rounded_once, read_tensors


def test_each_group_of_layers_gets_its_number():
    family = write_family()
    outcome = succeeds("calc", "a + [0.25, 0, -1/2]*(b - base)", "a=a", "b=b", "base=base", "-o", "out")
    assert not outcome.err
    for name, tensor in read_tensors("out").items():
        a, b, base = (family[model][name].double() for model in ("a", "b", "base"))
        assert_rounded_once(tensor, a + (0 if ".2." in name else -0.5 if ".3." in name else 0.25) * (b - base))


def test_lists_that_cannot_work():
    write_family()
    for expression, message in {
        "[1, 0]*a + [0, 1, 1]*b": "equally long",
        "a + [1, 1, 1, 1, 1]*(b - a)": "too few for 5 groups",
        "a - [0, 1]*b": "not a delta",
        "[a, b]": "only numbers",
        "a + [1, ]*(b - a)": "expected a name",
        "a + [1, 2*(b - a)": "expected a name",
    }.items():
        assert message in refused("calc", expression, "a=a", "b=b", "-o", "out")
