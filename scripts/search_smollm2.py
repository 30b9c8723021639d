"""Two searches on SmolLM2-135M, which take a few minutes on one core. Needs `chromium` on PATH.

`noise` must find its way back from a model with noise added. `trade` regenerates docs/images/search.png.
The texts and chats in docs/samples were written by a language model.
"""

import argparse
import io
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image

import weightsmith as ws

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

from support import SMOL_BASE, SMOL_CHAT  # noqa: E402
from support.browser import opened  # noqa: E402

TEXT, CHAT = ROOT / "docs/samples/text.jsonl", ROOT / "docs/samples/chat.jsonl"
NOISE = 0.15  # of each tensor's standard deviation
WIDTH = 1000


def undo_noise(folder: Path) -> None:
    model, generator = transformers.AutoModelForCausalLM.from_pretrained(SMOL_BASE), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += NOISE * weight.data.std() * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL_BASE).save_pretrained(folder)
    models = {"noisy": folder, "base": SMOL_BASE}
    found = ws.search("noisy + s*(base - noisy)", models, vary={"s": (0, 1.5)}, text=TEXT, trials=12, progress=print)
    losses = {one.name: one.held_out.score.value for one in (found.winner, *found.inputs)}
    undone = (losses["noisy"] - losses[found.winner.name]) / (losses["noisy"] - losses["base"])
    print(f"{found.recipe} undoes {undone:.1%} of the damage on the held-out text: {losses}\n{found.verdict}")
    if abs(found.best.values["s"] - 1) > 0.15 or undone < 0.95:
        sys.exit("The search did not find its way back.")


def plot_trade(folder: Path) -> None:
    models, vary = {"base": SMOL_BASE, "instruct": SMOL_CHAT}, {"s": "0:1.25:0.125"}
    found = ws.search(
        "base + s*(instruct - base)", models, vary=vary, text=TEXT, chat=CHAT, study=folder, progress=print
    )
    print(found.to_csv(), found.verdict, sep="")
    with opened(folder / "search.html", viewport={"width": WIDTH, "height": 1200}, device_scale_factor=1.5) as (
        page,
        *_,
    ):
        plots = page.locator("#plots").bounding_box()
        shot = page.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": plots["y"] + plots["height"] + 11})
    image = Image.open(io.BytesIO(shot)).convert("RGB")
    image = image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    image.save(ROOT / "docs/images/search.png", optimize=True)


torch.set_num_threads(1)
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("search", choices=["noise", "trade"])
with tempfile.TemporaryDirectory() as scratch:
    {"noise": undo_noise, "trade": plot_trade}[parser.parse_args().search](Path(scratch))
