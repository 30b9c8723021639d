"""Draw the README's chart from the latest results.

usage: python -m benchmarks.chart RESULTS.jsonl OUT.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

SHOWN = {  # title: our job, the peer's job, the peer's name
    "Chat vector": ("weightsmith", "mergekit-yaml", "mergekit"),
    "LoRA r=16": ("weightsmith", "PEFT merge_and_unload", "PEFT"),
    "Deltas": ("additive apply", "whole models in transformers", "transformers"),
    "To DeepSpeed": ("weightsmith, tp=1", "transformers and torch.save", "transformers"),
    "SLERP": ("weightsmith", "mergekit-yaml", "mergekit"),
    "DARE-TIES": ("weightsmith", "mergekit-yaml", "mergekit"),
}

results = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
rows = {(result["title"], row["job"]): row for result in results if result["shape"] == "1b" for row in result["rows"]}
figure = Figure(figsize=(9, 4), layout="constrained")
panels = figure.subplots(1, 2, sharey=True)
for axes, (key, heading, unit) in zip(
    panels, [("seconds", "Time", "{:.1f} s"), ("peak_mb", "Peak memory", "{:,.0f} MB")], strict=True
):
    for place, (title, (ours, peer, name)) in enumerate(SHOWN.items()):
        for job, label, shift, colour in ((ours, "weightsmith", -0.2, "#c2410c"), (peer, name, 0.2, "#a8b0bb")):
            bar = axes.barh(place + shift, rows[title, job][key], 0.38, color=colour)
            axes.bar_label(bar, [f"{unit.format(rows[title, job][key])}  {label}"], padding=3, fontsize=8)
    axes.set(title=heading, xticks=[], yticks=range(len(SHOWN)), yticklabels=list(SHOWN))
    axes.margins(x=0.4)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
panels[0].invert_yaxis()
figure.savefig(sys.argv[2], dpi=110)
