from pathlib import Path

import pytest
import torch

import weightsmith as ws
from support.browser import CHROMIUM, opened
from support.cli import cli
from support.models import EMBEDDING, NORM, QUERY, write_llama, write_tensors
from weightsmith.reports.diff import page as page_module
from weightsmith.reports.diff.heat import group_by_stack

MARKUP = '"><img src=x.png></script><script>document.title="ran"</script>'
VALUE = "model.layers.1.self_attn.v_proj.weight"


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_in_a_browser():
    added = ["<script>", "\u202eevil"]
    a = write_llama("a", added=added, extra={MARKUP: torch.ones(2), f"stack.0.{MARKUP}": torch.ones(2)})
    b = a | {QUERY: a[QUERY] * 1.5, VALUE: a[VALUE] * 1.125, NORM: a[NORM] * 1.01, EMBEDDING: a[EMBEDDING].clone()}
    b[EMBEDDING][-2:] += torch.tensor([[0.02], [0.01]])
    write_llama("b", added=[*added, MARKUP], extra=b | {MARKUP * 2: torch.ones(1)}, config={MARKUP: MARKUP})
    assert cli("diff", "a", "b", "--html", "pages/diff.html").status == 1

    with opened("pages/diff.html") as (page, requests, errors):

        def names():
            return page.locator("#tensors tbody tr:visible td:first-child").all_inner_texts()

        def colour(selector):
            return page.locator(selector).first.evaluate("element => getComputedStyle(element).backgroundColor")

        assert "4 of 23 tensors changed" in page.inner_text("#verdict")
        assert page.locator(".tokens code").all_inner_texts() == ["<script>", r"\u202eevil"]
        assert MARKUP in names() and MARKUP in page.inner_text("#settings") and MARKUP in page.inner_text("#findings")
        assert (page.title(), page.locator("script").count(), page.locator("img").count()) == ("a against b", 1, 0)

        cells = [f'.map td[title^="self_attn.{cell}"]' for cell in ("q_proj in layer 0", "v_proj in layer 1", "k_proj")]
        assert len(set(map(colour, cells))) == 3 and page.locator(".map td.heat").count() == 2
        assert "moved by 50.0%" in page.get_attribute(cells[0], "title")
        assert page.locator(cells[0]).bounding_box()["x"] < page.locator(cells[1]).bounding_box()["x"]

        assert names()[:4] == [QUERY, VALUE, EMBEDDING, NORM]
        page.click("text=Relative change")
        assert names()[-4:] == [NORM, EMBEDDING, VALUE, QUERY]
        page.click("#tensors >> text=Name")
        assert names() == sorted(names())
        page.fill("#filter", "layers.1.self_attn.v")
        assert names() == [VALUE]

        light = colour("body"), colour(cells[0])
        page.emulate_media(color_scheme="dark")
        assert colour("body") != light[0] and colour(cells[0]) != light[1]
    assert requests == [Path("pages/diff.html").resolve().as_uri()] and not errors


def test_experts_share_a_cell_and_towers_get_their_own_map():
    names = [f"model.layers.{layer}.experts.{expert}.up.weight" for layer in (0, 1) for expert in range(4)]
    a = dict.fromkeys([*names, "vision.blocks.0.fc.bias", NORM], torch.ones(4))
    write_tensors("a", a)
    write_tensors("b", a | {names[5]: torch.zeros(4)})
    (text, vision), outside = group_by_stack(ws.diff("a", "b").distances)
    assert {layer: cell.relative_norm for layer, cell in text.modules["experts.*.up"].items()} == {0: 0, 1: 0.5}
    assert (vision.name, list(vision.modules), list(outside)) == ("vision.blocks", ["fc.bias"], ["model.norm"])


def test_pages_with_nothing_or_too_much_to_show(monkeypatch):
    write_llama("a")
    write_llama("b", 1, extra={QUERY: torch.full((16, 16), torch.nan)})
    write_tensors("unrelated", {"x": torch.ones(1)})
    assert "equal in every value" in ws.diff("a", "a").to_html()
    assert "no tensor in common" in ws.diff("a", "unrelated").to_html()
    monkeypatch.setattr(page_module, "MOST_ROWS", 5)
    html = ws.diff("a", "b").to_html()
    assert "the 5 that moved most, of 21" in html and f">{QUERY}</td>" in html and "cell broken" in html
