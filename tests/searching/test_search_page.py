import math
import shutil
from pathlib import Path

import pytest

import weightsmith as ws
from support.browser import CHROMIUM, opened
from support.merging import recipe_of
from support.scoring import DOCUMENTS

MARKUP = '"><img src=x>'


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_in_a_browser():
    shutil.move("b", MARKUP)
    recipe = recipe_of("linear", {"a": {"weight": "w"}, MARKUP: {"weight": 1}})
    found = ws.search(recipe, vary={"w": [-1, 0.5, 1, 3]}, text=DOCUMENTS, chat="chat.jsonl", study="study")
    scored = sorted(found.trials[1:], key=lambda trial: trial.standing.score.value)

    with opened("study/search.html") as (page, requests, errors):

        def centre(selector):
            box = plot.locator(selector).bounding_box()
            return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

        def numbers():
            return list(map(int, page.locator("#trials tbody td:first-child").all_inner_texts()))

        assert page.inner_text("#verdict") == found.verdict and MARKUP in page.inner_text("#contenders")
        assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
        titles = [f"{name} against w" for name in ("text.loss + chat.loss", "text.loss", "chat.loss")]
        assert page.locator("figcaption").all_inner_texts() == [*titles, "chat.loss against text.loss"]

        plot = page.locator("figure").first
        assert [plot.locator(kind).count() for kind in (".trial", ".best", ".failed", "line.input")] == [2, 1, 1, 2]
        # Each dot must lie where the axes' own labels put its value and its score.
        ticks = {axis: [float(text) for text in plot.locator(f"text.{axis}").all_text_contents()] for axis in "xy"}
        lines = [centre(f".rule >> nth={index}") for index in range(len(ticks["x"]) + len(ticks["y"]))]
        pixels = {"y": [y for _, y in lines[: len(ticks["y"])]], "x": [x for x, _ in lines[len(ticks["y"]) :]]}
        for trial in scored:
            dot, values = centre(f"circle:has-text('trial {trial.number}:')"), (trial.values["w"], trial.standing.cost)
            for axis, pixel, value in zip("xy", dot, values, strict=True):
                share = (value - ticks[axis][0]) / (ticks[axis][-1] - ticks[axis][0])
                assert pixel == pytest.approx(pixels[axis][0] + share * (pixels[axis][-1] - pixels[axis][0]), abs=1)
        assert plot.locator(".best").bounding_box()["width"] > plot.locator(".trial").first.bounding_box()["width"] > 5

        assert numbers() == [1, 2, 3, 4]
        page.click("#trials >> text=Score")
        page.click("#trials >> text=Score")
        assert numbers() == [*(trial.number for trial in scored), 1]
    assert requests == [Path("study/search.html").resolve().as_uri()] and not errors


@pytest.mark.parametrize("scores", [[0, 0, 0], [math.nan, math.nan, 1e-300], [-1e300, 1e300, 5]])
def test_scores_that_are_hard_to_plot(scores):
    left = iter(scores)
    options = {"vary": {"s": (0, 1)}, "trials": 1, "scorer": lambda *_: next(left)}
    page = ws.search("a + s*(b - a)", {"a": "a", "b": "b"}, **options).to_html()
    assert page.count('<circle class="best" cx="50.0%"') == 1 and "nan%" not in page
