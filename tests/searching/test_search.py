import csv
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import weightsmith as ws
from support.cli import refused, succeeds
from support.devices import DEVICES
from support.merging import recipe_of, write_recipe
from support.models import NORM, QUERY, assert_rounded_once, assert_same_tensors, read_json, read_tensors, write_llama
from support.scoring import CHAT, DOCUMENTS, compute_loss
from weightsmith.reports.evaluation.data import select
from weightsmith.reports.evaluation.loading import LoadedModel
from weightsmith.reports.evaluation.metrics import Metric
from weightsmith.reports.verify import memory
from weightsmith.searching.objective import Objective
from weightsmith.searching.space import parse_variable

BLEND, PAIR = "a + s*(b - a)", {"a": "a", "b": "b"}
COMMAND = "search", BLEND, "a=a", "b=b", "--text", "text.jsonl", "-o", "out"
SEARCHED, HELD_OUT = ([DOCUMENTS[i] for i in select(8, split, None, 0.25)] for split in ("search", "held_out"))


def closeness(target):
    """A scorer that is highest for these weights."""
    return lambda model, _: -sum(float((model.state_dict()[name] - t).square().sum()) for name, t in target.items())


def blend(family, share):
    return {name: a.double() + share(name) * (family["b"][name].double() - a) for name, a in family["a"].items()}


def test_each_trial_scores_as_the_model_that_calc_writes():
    found = succeeds(*COMMAND, "--vary", "s=-0.5:1.5:0.5", "--dtype", "bfloat16", "--json").json
    losses = {}
    for s in (-0.5, 0, 0.5, 1, 1.5):
        ws.calc(f"a + {s}*(b - a)", PAIR).save(f"s={s}", dtype="bfloat16")
        losses[s] = compute_loss(f"s={s}", SEARCHED)
    assert {t["values"]["s"]: t["score"]["value"] for t in found["trials"]} == pytest.approx(losses, rel=1e-6)
    best = min(losses, key=losses.get)
    assert_same_tensors(read_tensors("out"), read_tensors(f"s={best}"))
    assert Path("out.search/best.txt").read_text() == f"a + {best}*(b - a)\n"
    assert read_json("out/weightsmith.json")["history"]["parameters"]["values"] == {"s": best}

    held_out = {one["name"]: one["held_out"]["score"]["value"] for one in (found["winner"], *found["inputs"])}
    assert list(held_out.values()) == pytest.approx([compute_loss(m, HELD_OUT) for m in ("out", "a", "b")], rel=1e-6)
    assert found["lead"]["value"] == pytest.approx(
        min(held_out["a"], held_out["b"]) - compute_loss("out", HELD_OUT), abs=1e-5
    )
    assert found["examples"] == {"search": {"text": 6}, "held_out": {"text": 2}}
    with open("out.search/trials.csv") as table:
        assert {float(r["s"]): float(r["text.loss"]) for r in csv.DictReader(table)} == pytest.approx(losses, rel=1e-6)


@pytest.mark.parametrize(("sampler", "trials", "error"), [(None, 9, 0.03), ("tpe", 20, 0.1), ("cmaes", 20, 0.1)])
def test_the_samplers_find_a_known_best(family, sampler, trials, error):
    scorer = closeness(blend(family, lambda _: 0.3))
    found = ws.search(BLEND, PAIR, vary={"s": (-1, 2)}, scorer=scorer, trials=trials, sampler=sampler)
    assert found.best.values["s"] == pytest.approx(0.3, abs=error) and len(found.trials) == trials
    assert found.beats_inputs and "beats the best input, a," in found.verdict and found.sampler == (sampler or "gp")
    assert "nothing is held out" in found.warnings[0] and found.winner.held_out is None


def test_it_says_when_no_candidate_beats_an_input():
    Path("score.py").write_text(
        "def plain(model, tokenizer):\n    return -abs(model.model.norm.weight[0] - {})".format(
            float(read_tensors("b")[NORM][0])
        )
    )
    line = "search", BLEND, "a=a", "b=b", "--scorer", "score.py:plain", "--vary", "s=0.1,0.5"
    assert "No candidate beats the best input, b:" in succeeds(*line, "-o", "out").out
    assert "warning: No candidate beats" in succeeds(*line, "-o", "quiet", "-q").err


def test_the_model_card_names_no_local_path():
    Path("score.py").write_text("def plain(model, tokenizer):\n    return 0")
    here = Path.cwd()
    succeeds(*COMMAND, "--vary", "s=0.1,0.5", "--scorer", f"{here}/score.py:plain", "--study", here / "study")
    card = Path("out/README.md").read_text()
    assert "--vary s=0.1,0.5 --text text.jsonl --scorer score.py:plain" in card and str(here) not in card


def test_a_winner_that_equals_the_base_is_still_written(family):
    recipe = recipe_of("task_arithmetic", {"a": {"weight": "w"}}, "base")
    found = ws.search(recipe, vary={"w": [0, 1]}, scorer=closeness(family["base"]))
    found.model.save("out")
    assert_same_tensors(read_tensors("out"), family["base"])
    assert not found.beats_inputs and "scores the same" in found.verdict


@pytest.mark.parametrize(
    "merge", [BLEND, recipe_of("task_arithmetic", {"b": {"weight": "$s"}}, "a")], ids=["sum", "recipe"]
)
def test_groups_of_layers_get_their_own_values_and_only_what_changed_is_computed(family, merge):
    target = blend(family, lambda name: 0.75 if ".2." in name or ".3." in name else 0.25)
    found = ws.search(merge, PAIR, vary={"s": [0.25, 0.75]}, layer_groups=2, scorer=closeness(target))
    assert found.best.values == {"s": [0.25, 0.75]}
    assert [trial.computed for trial in found.trials] == [39, 18, 39, 18]  # two layers have 18 tensors
    assert not found.model.save("out").warnings
    for name, tensor in read_tensors("out").items():
        assert_rounded_once(tensor, target[name])
    assert ("a + [0.25, 0.75]*(b - a)" if merge is BLEND else "weight: [0.25, 0.25, 0.75, 0.75]") in found.recipe


def test_a_recipes_parameter_is_varied_wherever_it_is_set():
    def recipe(density, scale=None):
        models = {name: {"weight": 0.5, "density": density} for name in "ab"}
        return recipe_of("dare_ties", models, "base", **({"lambda": scale} if scale else {}))

    options = "--vary", "density=0.3,0.8", "--vary", "lambda=0.5,1", "--seed", 3, "--holdout", 0, "--json"
    found = succeeds("search", write_recipe(recipe(0.5)), "--text", "text.jsonl", *options, "-o", "out").json
    assert len(found["trials"]) == 4 and [one["name"] for one in found["inputs"]] == ["base", "a", "b"]
    for trial in found["trials"]:
        ws.merge_recipe(recipe(*trial["values"].values()), seed=3).save(folder := f"trial{trial['number']}")
        assert trial["score"]["value"] == pytest.approx(compute_loss(folder), rel=1e-6)
    succeeds("merge", "out.search/best.yml", "--seed", 3, "-o", "again")
    assert_same_tensors(read_tensors("again"), read_tensors("out"))
    assert Path("out/mergekit_config.yml").read_text() == Path("again/mergekit_config.yml").read_text()


def test_candidates_may_differ_in_their_vocabulary_and_ties():
    write_llama("plain", 0, tied=True, layers=4)
    models = {"plain": "plain", "a": "a"}
    found = ws.search("plain + s*(a - plain)", models, vary={"s": [-0.5, 0, 0.5]}, text=DOCUMENTS, holdout=0)
    for trial in found.trials:
        ws.calc(f"plain + {trial.values['s']}*(a - plain)", models).save(folder := f"trial{trial.number}")
        assert trial.standing.score.value == pytest.approx(compute_loss(folder), rel=1e-6)


def test_the_summary_shows_each_term_and_one_warning_for_borrowed_templates():
    write_llama("x", 5, layers=4), write_llama("y", 6, layers=4)
    line = "search", "a + s*(x - y)", "a=a", "x=x", "y=y", "--vary", "s=0.2,0.7", "-o", "out"
    outcome = succeeds(*line, "--text", "text.jsonl", "--chat", "chat.jsonl", "--holdout", 0)
    total, text, chat = (row.split() for row in outcome.out.splitlines()[1:4])
    assert (text[0], chat[0]) == ("text.loss", "chat.loss")
    assert float(text[1]) == pytest.approx(compute_loss("out"), abs=0.01)
    assert float(total[-3]) == pytest.approx(float(text[1]) + float(chat[1]), abs=0.02)
    assert "x and y have no chat template, and get that of the merged model" in outcome.err


def test_a_weighted_sum_of_text_and_chat():
    options = "--chat", "chat.jsonl", "--objective", "text.bits_per_byte", "--objective", "chat=2"
    found = succeeds(*COMMAND, "--vary", "s=0.2,0.7", *options, "--json").json
    assert found["objective"] == "text.bits_per_byte + 2*chat.loss" and not found["higher_is_better"]
    for trial in found["trials"]:
        metrics = {name: metric["value"] for name, metric in trial["metrics"].items()}
        assert trial["score"]["value"] == pytest.approx(metrics["text.bits_per_byte"] + 2 * metrics["chat.loss"])


def test_terms_that_point_the_other_way_are_subtracted():
    scores = {"text.loss": Metric(3, 0.3), "pick.acc": Metric(0.5, 0.2, True)}
    assert Objective({"pick": 2, "text": 1}).apply(scores) == Metric(-2, 0.5, True)
    assert Objective({"text": 1, "pick.acc": 2}).apply(scores) == Metric(2, 0.5, False)
    assert Objective({"text": -1, "pick": 2}, is_maximised_as_given=True).apply(scores) == Metric(-2, 0.5, True)
    better = scores | {"pick.acc": Metric(0.75, 0, True)}
    for weights in ({"pick": 2, "text": 1}, {"text": 1, "pick": 2}):
        assert Objective(weights).measure_lead(better, scores).value == 0.5


def test_errors_of_the_same_examples_add_up_in_full():
    scores = {"pick.acc": Metric(0.5, 0.1, True), "pick.acc_norm": Metric(0.5, 0.1, True), "text.loss": Metric(3, 0.4)}
    assert Objective({"pick.acc": 1, "pick.acc_norm": 2, "text": 1}).apply(scores).stderr == pytest.approx(0.5)


def test_one_value_that_cancels_something_does_not_refuse_the_search():
    dry = "--text", "text.jsonl", "-o", "out", "--dry-run"
    ranges = "--vary", "s=0:1:0.5", "--vary", "t=0:1:0.5"  # at t = 1, s changes nothing
    succeeds("search", "(1-t)*((1-s)*a + s*b) + t*c", "a=a", "b=b", "c=c", *ranges, *dry)
    recipe = recipe_of("linear", {"a": {"weight": "w"}, "b": {"weight": 1}})
    succeeds("search", write_recipe(recipe), "--vary", "w=-1:1:0.5", *dry)  # at w = -1, the weights sum to 0


def test_a_slip_that_ended_a_search_before_any_trial_does_not_block_resuming():
    write_llama("extra", 5, layers=4, extra={"v_head.weight": torch.ones(1, 16)}, **CHAT)
    options = {"vary": {"s": [0.2, 0.7]}, "text": DOCUMENTS[:1], "study": "study", "resume": True, "exclude": ["v_*"]}
    with pytest.raises(ws.WeightsmithError, match="the metrics are"):
        ws.search(BLEND, PAIR, objective="text.los", **options | {"exclude": []})
    found = ws.search(BLEND, {"a": "extra", "b": "b"}, objective="text.loss", **options)
    assert len(found.trials) == 2 and sum("scored without v_head.weight" in text for text in found.warnings) == 2


def test_failed_trials_do_not_end_the_search(family):
    def scorer(model, tokenizer):
        return math.nan if (score := closeness(blend(family, lambda _: 0.5))(model, tokenizer)) < -1000 else score

    found = ws.search(BLEND, PAIR, vary={"s": [-1e9, 0.5, 100]}, scorer=scorer, dtype="float16")
    overflow, fine, not_a_number = (trial.standing for trial in found.trials)
    assert "too large" in overflow.failure and not_a_number.failure == "scorer is nan"
    assert fine.score.value == pytest.approx(0, abs=1e-3) and "2 trials failed" in found.warnings[-1]
    recipe = recipe_of("linear", {"a": {"weight": "w"}, "b": {"weight": 1}})
    found = ws.search(recipe, vary={"w": [-1, 1, 2]}, scorer=scorer)
    assert "sum to" in found.trials[0].standing.failure and found.best.values == {"w": 1}
    with pytest.raises(ws.WeightsmithError, match="Every trial failed"):
        ws.search(BLEND, PAIR, vary={"s": [0, 1]}, scorer=lambda *_: math.inf)


def test_a_load_that_failed_halfway_leaves_no_stale_weights(family):
    write_llama("wild", layers=4, extra={QUERY.replace(".0.", ".3."): torch.full((16, 16), 3e38)}, **CHAT)
    loaded, fine = LoadedModel("float32"), ws.open("a")._checkpoint
    assert (loaded.load(fine), loaded.load(fine)) == (39, 0)
    with pytest.raises(ws.WeightsmithError, match="too large"):
        loaded.load(ws.calc("2*wild - a", {"wild": "wild", "a": "a"})._checkpoint)
    loaded.load(fine)
    assert_same_tensors(loaded.module.state_dict(), family["a"])


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_device_gives_the_scores_of_the_cpu(device):
    def search(device):
        found = ws.search(BLEND, PAIR, vary={"s": [0.2, 0.7]}, text=DOCUMENTS, scorer=note_device, device=device)
        return [trial.standing.score.value for trial in found.trials]

    def note_device(model, _):
        return used.append(model.device.type) or 0

    used = []
    assert search("cpu") == pytest.approx(search(device), rel=1e-4)
    assert used[-1] == ("cuda" if device == "cuda" else "cpu")
    there, here = (ws.evaluate("a", against="b", text=DOCUMENTS, device=d).scores["a"] for d in (device, "cpu"))
    assert there["text.kl"].value == pytest.approx(here["text.kl"].value, rel=1e-3)


@given(st.floats(-1e6, 1e6), st.floats(1e-6, 1e6), st.floats(0, 1))
def test_rounded_values_stay_in_range_and_close(low, width, share):
    variable = parse_variable("s", (low, low + width))
    rounded = variable.round(value := low + share * width)
    assert variable.low <= rounded <= variable.high and abs(rounded - value) <= width / 1000


def test_steps_reach_the_end_exactly():
    assert parse_variable("s", "0:0.3:0.1").choices == (0, 0.1, 0.2, 0.3)
    assert parse_variable("s", torch.linspace(1, 0, 3)).choices == (0, 0.5, 1)


def test_refusals_come_before_any_work(monkeypatch):
    monkeypatch.setattr(LoadedModel, "load", lambda *_: pytest.fail("loaded before the checks"))
    Path("empty.txt").touch()
    ws.open("a").save("copy")
    write_recipe(recipe_of("linear", {"a": {"weight": 0.3}, "b": {"weight": 0.7}}))
    blend, text = "a+s*(b-a) a=a b=b", "--text text.jsonl"
    for line, message in {
        f"{blend} {text}": "Give --vary",
        f"{blend} --vary s=0:1": "Give --text, --chat, --task or --scorer",
        f"{blend} --vary s=0:1 --text empty.txt": "empty.txt holds no text",
        f"{blend} {text} --vary s=1:1": "s=1:1 varies nothing",
        f"{blend} {text} --vary s=0.5": "s=0.5 varies nothing",
        f"{blend} {text} --vary s=0:1:2": "varies nothing",
        f"{blend} {text} --vary s=1:0": "going upwards",
        f"{blend} {text} --vary s=0-1": "Cannot read s=0-1",
        f"{blend} {text} --vary s=0:nan": "Cannot read s=0:nan",
        f"{blend} {text} --vary s=0:1:1e-12": "limit of 100,000 trials",
        f"{blend} {text} --vary s=0:1 --vary t=0:1": "t varies nothing",
        f"{blend} {text} --vary a=0:1": "a is a model",
        f"a+s*(b-a) a=a b=copy {text} --vary s=0:1": "s varies nothing: the weights are the same",
        f"s*(b-a) a=a b=b {text} --vary s=0:1": "is a delta",
        f"recipe.yml {text} --vary density=0.2:0.9": "density varies nothing",
        f"recipe.yml {text} --vary weight=0.2:0.9": "weight varies nothing",  # normalised, and the same for both
        f"recipe.yml {text} --vary w=0:1": "has no parameter w",
        f"recipe.yml x=c {text} --vary weight=0:1": "x is given, but recipe.yml does not use it",
        f"{blend} {text} --vary s=0:1 t=0:1": "Give --vary before each range",
        f"absent.yml {text} --vary w=0:1": "absent.yml is not a file",
        f"{blend} {text} --vary s=0:1 --layer-groups 5": "4 layers, too few for 5 groups",
        f"{blend} {text} --vary s=0,1,2 --trials 2": "The grid has 3 points",
        f"{blend} {text} --vary s=0:1 --objective chat": "gives only text",
        f"{blend} {text} --vary s=0:1 --objective text --objective text=2": "--objective gives text twice",
        f"{blend} {text} --vary s=0:1 --sampler best": "Unknown sampler",
        f"{blend} {text} --vary s=0:1 --holdout 25": "--holdout is a share",
        f"{blend} {text} --vary s=0:1 --scorer absent.py:f": "--scorer takes a file",
        f"{blend} {text} --vary s=0:1 -o c": "c is not empty",
        f"{blend} {text} --vary s=0:1 --study c": "c holds something other than a search",
        f"{blend} {text} --vary s=0:1 --study a/trials": "lies inside the input",
        f"{blend} {text} --vary s=0:1 --study out/trials": "--study must lie outside",
    }.items():
        assert message in refused("search", "-o", "out", *line.split()), line
    assert "Would write out" in succeeds(*COMMAND, "--vary", "s=0:1", "--dry-run").out and not list(Path().glob("out*"))
    monkeypatch.setattr(memory, "available", lambda: memory.OVERHEAD + 25_000)
    assert "--run-dtype bfloat16 needs" in refused(*COMMAND, "--vary", "s=0:1")
