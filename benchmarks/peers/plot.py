"""Draws the results as bars: plot.py TITLE RESULTS_JSON TARGET. Runs in the peers' environment."""

import json
import sys

from matplotlib.figure import Figure

PANELS = {
    "solo.decode_tok_s": "One client, tokens/s",
    "chat.output_tok_s": "16 clients, tokens/s",
    "long.first_token_s": "4,000-token prompt, seconds\n(lower is better)",
}
COLOURS = {"hotslot": "#d9480f", "llama.cpp": "#adb5bd", "OpenVINO GenAI": "#495057"}

title, results = sys.argv[1], json.loads(sys.argv[2])
widths = list(dict.fromkeys(name.split(", ")[0] for name in results))
figure = Figure(figsize=(11, 3.6), layout="constrained")
for axes, (key, heading) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
    for index, (engine, colour) in enumerate(COLOURS.items()):
        places = [at + 0.28 * (index - 1) for at in range(len(widths))]
        values = [results[f"{width}, {engine}"][key] for width in widths]
        bars = axes.bar(places, values, 0.26, color=colour, label=engine)
        axes.bar_label(bars, fmt="%.0f" if key.endswith("tok_s") else "%.1f", fontsize=8)
    axes.set(title=heading, xticks=range(len(widths)), xticklabels=widths, yticks=[])
    axes.spines[["top", "right", "left"]].set_visible(False)
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
figure.suptitle(title)
figure.savefig(sys.argv[3], dpi=100)
