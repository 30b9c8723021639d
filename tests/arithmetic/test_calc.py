from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import weightsmith as ws
from support.cli import refused, succeeds
from support.models import (
    EMBEDDING,
    NORM,
    QUERY,
    TEMPLATE,
    WORDS,
    assert_rounded_once,
    assert_same_tensors,
    load_model,
    load_tokenizer,
    read_json,
    read_tensors,
    write_llama,
)
from weightsmith.operations.arithmetic.expression import parse_expression

numbers = st.sampled_from(["2", "0.5", ".25", "1e-1", "3."])
expressions = st.recursive(
    st.sampled_from("abc"),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from("+-"), inner),
        st.builds("{}*({})".format, numbers, inner),
        st.builds("({}){}{}".format, inner, st.sampled_from("*/"), numbers),
        st.builds("-{}".format, inner),
    ),
    max_leaves=8,
)


@given(expressions)
def test_parsing_agrees_with_python(text):
    values = {"a": 1.0, "b": 100.0, "c": 10000.0}
    ours = sum(weight * Fraction(values[name]) for name, weight in parse_expression(text).items())
    assert float(ours) == pytest.approx(eval(text, dict(values)), abs=1e-6)


@given(st.text("ab01.e+-*/() ²é", max_size=12))
def test_any_text_parses_or_is_refused(text):
    try:
        assert all(name in text for name in parse_expression(text))
    except ws.WeightsmithError as error:
        assert "^" in str(error)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("a * b", "multiplied or divided by numbers"),
        ("a + b + 1", "number cannot be added"),
        ("(a + b", "expected )"),
        ("a + 2b", "expected +"),
        ("(a + b) / 0", "division by zero"),
        ("__import__('os').system('touch x')", "expected +"),
        ("a + b - c", "no c=MODEL"),
        ("2 * a", "b is given"),
        ("(" * 5000 + "a+b" + ")" * 5000, "limit of 100 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_expressions(expression, expected):
    assert expected in refused("calc", expression, "a=a", "b=b", "-o", "out")


def test_an_unquoted_expression_gets_a_hint():
    assert "in quotes" in refused("calc", "a", "+", "b", "a=a", "b=b", "-o", "out")


def calc(expression, *options, output="out"):
    return succeeds("calc", expression, *(f"{n}={n}" for n in parse_expression(expression)), "-o", output, *options)


def test_a_weighted_mean_with_an_exact_sum():
    a, b, c = (write_llama(name, seed, dtype=torch.bfloat16) for seed, name in enumerate("abc"))
    assert not calc("0.1*a + 0.2*b + 0.7*c").err
    for name, tensor in read_tensors("out").items():
        assert_rounded_once(tensor, 0.1 * a[name].double() + 0.2 * b[name].double() + 0.7 * c[name].double())


def test_one_model_alone_is_copied_bit_for_bit():
    odd = torch.tensor([torch.nan, -0.0, torch.inf])
    tensors = write_llama("a", extra={"odd": odd, "empty": torch.ones(0, 3), "scalar": torch.tensor(1.5)})
    assert calc("a", "--json").json["computed"] == 0
    assert_same_tensors(read_tensors("out"), tensors)


def test_a_sum_other_than_0_or_1_gets_a_warning():
    a, b = write_llama("a", 1), write_llama("b", 2)
    assert "sum to 1.5" in calc("a + b/2").err
    assert_rounded_once(read_tensors("out")[QUERY], a[QUERY].double() + b[QUERY].double() / 2)


def test_side_files_come_from_the_first_model_or_the_chosen_one():
    for seed, name in enumerate("ab"):
        write_llama(name, seed, config={"mark": name})
    calc("(b + a)/2")
    calc("(b + a)/2", "--files-from", "a", output="chosen")
    assert (read_json("out/config.json")["mark"], read_json("chosen/config.json")["mark"]) == ("b", "a")


def test_a_template_comes_along_from_exactly_one_added_model():
    words = (*WORDS, "<im_start>", "<im_end>")
    write_llama("base", 1, words=words)
    for seed, name in enumerate(("chat", "other"), 2):
        write_llama(name, seed, words=words, template=TEMPLATE + name, eos="<im_end>")
    calc("base + chat - other")
    assert load_tokenizer("out").chat_template == TEMPLATE + "chat"
    assert read_json("out/generation_config.json")["eos_token_id"] == [9, 2]
    assert "--files-from" in calc("(base + chat + other)/3", output="several").err
    assert load_tokenizer("several").chat_template is None


def test_a_base_with_a_template_gains_the_end_of_turn_token():
    words = (*WORDS, "<im_start>", "<im_end>")
    write_llama("base", 1, words=words, template=TEMPLATE)
    write_llama("chat", 2, words=words, template=TEMPLATE, eos="<im_end>")
    calc("(base + chat)/2")
    assert read_json("out/generation_config.json")["eos_token_id"] == [2, 9]


class TestDeltas:
    def test_a_delta_in_one_file_knows_its_vocabulary(self):
        write_llama("chat", 1, words=(*WORDS[:3], *"edcba")), write_llama("base", 2)
        calc("chat - base", output="d.safetensors")
        assert "without its tokenizer" in refused("calc", "m + d", "m=base", "d=d.safetensors", "-o", "out")
        succeeds("calc", "m - d", "m=chat", "d=d.safetensors", "-o", "out")

    def test_a_delta_is_marked_and_can_be_added_later(self):
        subject, chat, base = (write_llama(name, seed) for seed, name in enumerate(("subject", "chat", "base")))
        assert "(delta)" in calc("chat - base", output="delta").out
        assert read_json("delta/weightsmith.json")["kind"] == "delta"
        assert not calc("0.5*delta + subject").err
        assert read_json("out/weightsmith.json")["kind"] == "weights"
        for name, tensor in read_tensors("out").items():
            assert_rounded_once(tensor, subject[name].double() + 0.5 * (chat[name].double() - base[name].double()))

    def test_a_delta_is_not_a_model(self):
        write_llama("a", 1), write_llama("b", 2)
        calc("a - b", output="delta")
        message = refused("chat-vector", "delta", "--chat", "a", "--base", "b", "-o", "out")
        assert "is a delta" in message and "delta apply" in message

    def test_what_a_delta_holds_whole_is_never_added_to_anything(self):
        added = ["<im_start>", "<im_end>", "<both>"]
        chat = write_llama("chat", 1, added=added, template=TEMPLATE, extra={"new": torch.ones(2)})
        base = write_llama("base", 2)
        grown = write_llama("grown", 3, added=added[2:], extra={"new": torch.zeros(2)})
        calc("chat - base", "--exclude", NORM, output="delta")
        calc("grown + delta")
        out = read_tensors("out")
        assert torch.equal(out["new"], grown["new"]) and torch.equal(out[NORM], grown[NORM])
        assert_rounded_once(
            out[EMBEDDING][:8], (grown[EMBEDDING][:8] + (chat[EMBEDDING][:8] - base[EMBEDDING])).double()
        )
        assert torch.equal(out[EMBEDDING][8:], torch.cat([grown[EMBEDDING][8:], chat[EMBEDDING][8:10]]))
        calc("0.5*delta", output="half")
        calc("base + 2*half", output="restored")
        restored = read_tensors("restored")
        assert torch.equal(restored["new"], chat["new"])
        assert_rounded_once(restored[EMBEDDING], chat[EMBEDDING].double())
        assert load_tokenizer("restored").chat_template == TEMPLATE


def test_python_operators():
    a, b = write_llama("a", 1), write_llama("b", 2)
    first, second = ws.open("a"), ws.open("b")
    mean = sum([first, second]) / 2
    assert (mean.kind, (first - second).kind, list(mean)) == ("weights", "delta", list(first))
    assert_rounded_once(torch.from_numpy(mean[QUERY].read()), (a[QUERY].double() + b[QUERY].double()) / 2)
    mean.save("out", dtype=torch.bfloat16)
    assert load_model("out").dtype == torch.bfloat16
    with pytest.raises(TypeError):
        first * second


def test_an_update_too_small_to_matter_gets_no_warning():
    weight = write_llama("a", dtype=torch.bfloat16)[QUERY].clone()
    weight.view(torch.int16)[0, 0] += 1
    write_llama("b", dtype=torch.bfloat16, extra={QUERY: weight})
    report = ((ws.open("a") + ws.open("b")) / 2).save("out")
    assert report.retained == 0 and not report.warnings
