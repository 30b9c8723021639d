"""The expected recipes are written by hand, from what mergekit-evolve does with a genome."""

import math

import pytest
import yaml

import weightsmith as ws
from support.cli import refused, succeeds
from support.merging import write_recipe
from support.models import QUERY, assert_rounded_once, assert_same_tensors, read_tensors
from support.scoring import DOCUMENTS, write_task


def evolve(trials=2, vary=None, random_init=True, **genome):
    return ws.search({"genome": genome, "random_init": random_init}, vary=vary, text=DOCUMENTS[:1], trials=trials)


@pytest.mark.slow
def test_a_file_runs_unchanged():
    write_task()
    write_recipe(
        """
        genome:
          models: [a, b]
          merge_method: dare_ties
          base_model: base
          tokenizer_source: base
          layer_granularity: 2
        tasks:
          - pick
          - {name: pick, weight: -0.5, metric: "brier_score,none"}
        limit: 12
        """
    )
    found = succeeds("search", "recipe.yml", "--include-path", "tasks", "--trials", 3, "-o", "out", "--json").json
    assert (found["sampler"], found["objective"]) == ("cmaes", "pick.acc - 0.5*pick.brier_score")
    assert found["examples"] == {"search": {"pick": 9}, "held_out": {"pick": 3}}
    start = {"weight_1": [0.5, 0.5], "weight_2": [0.5, 0.5], "density_1": [1, 1], "density_2": [1, 1]}
    assert found["trials"][0]["values"] == start != found["trials"][1]["values"]
    assert found["best"]["score"]["value"] == max(trial["score"]["value"] for trial in found["trials"])
    assert yaml.safe_load(found["recipe"])["parameters"] == {"normalize": True}
    succeeds("merge", "out.search/best.yml", "-o", "again")
    assert_same_tensors(read_tensors("again"), read_tensors("out"))

    whole = ws.evaluate("out", tasks=["tasks/pick.yaml"], limit=12, apply_chat_template=True).scores["out"]
    parts = [found["winner"][part]["metrics"]["pick.brier_score"]["value"] for part in ("searched", "held_out")]
    assert whole["pick.brier_score"].value == pytest.approx(0.75 * parts[0] + 0.25 * parts[1], rel=1e-5)


@pytest.mark.parametrize("smooth", [False, True])
def test_genes_go_to_their_model_filter_and_layers(family, smooth):
    genome = {"models": ["a", "base", "b"], "base_model": "base", "filters": ["self_attn"], "layer_granularity": 2}
    found = evolve(merge_method="task_arithmetic", smooth=smooth, vary={"weight": (-2, -1)}, **genome)
    found.model.save("out")
    genes, written = found.best.values, read_tensors("out")
    assert list(genes) == ["weight_1_1", "weight_1", "weight_3_1", "weight_3"] and max(genes["weight_1"]) <= -1
    for layer in range(4):
        share = layer / 3 if smooth else layer // 2
        for part, suffix in (("self_attn.q_proj", "_1"), ("mlp.up_proj", "")):
            base, a, b = (family[m][name := f"model.layers.{layer}.{part}.weight"].double() for m in ("base", "a", "b"))
            weights = [(1 - share) * g[0] + share * g[1] for g in (genes[f"weight_{n}{suffix}"] for n in (1, 3))]
            assert_rounded_once(written[name], base + weights[0] * (a - base) + weights[1] * (b - base))


def test_slerp_takes_the_two_largest_genes():
    found = evolve(merge_method="slerp", models=["a", "b", "c"], layer_granularity=2)
    found.model.save("out")
    genes = {model: found.best.values[f"weight_{number}"][0] for number, model in enumerate("abc", 1)}
    _, second, first = sorted(genes, key=genes.get)
    t = math.exp(genes[second]) / (math.exp(genes[first]) + math.exp(genes[second]))
    expected = ws.merge("slerp", [second], base=first, parameters={"t": t})[QUERY].read()
    assert read_tensors("out")[QUERY].numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer_granularity": 3}, "must divide the 4 layers"),
        ({"merge_method": "ties"}, "ties needs a base_model"),
        ({"merge_method": "slerp", "smooth": True}, "neither filters nor smooth"),
        ({"models": ["a", "a"]}, "each once"),
        ({"smoth": True}, "Did you mean smooth?"),
    ],
)
def test_slips_in_a_genome(change, message):
    write_recipe({"genome": {"models": ["a", "b"], "merge_method": "linear"} | change})
    assert message in refused("search", "recipe.yml", "--text", "text.jsonl", "-o", "out")
