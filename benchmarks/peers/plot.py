"""Draws medians as bars, with their ranges: plot.py TITLE SAMPLES_JSON TARGET

Runs in the peers' environment.
"""

import json
import statistics
import sys

from matplotlib.figure import Figure

PANELS = {
    "solo.decode_tok_s": "One client, tokens/s",
    "chat.output_tok_s": "16 clients, tokens/s",
    "long.first_token_s": "4,000-token prompt, seconds\n(lower is better)",
}
COLOURS = {
    "hotslot": "#d9480f",
    "llama.cpp": "#adb5bd",
    "ik_llama.cpp": "#868e96",
    "OpenVINO GenAI": "#495057",
}

title, results = sys.argv[1], json.loads(sys.argv[2])
widths = list(dict.fromkeys(name.split(", ")[0] for name in results))
engines = [engine for engine in COLOURS if f"{widths[0]}, {engine}" in results]
pitch = 0.88 / len(engines)
figure = Figure(figsize=(11, 3.6), layout="constrained")
for axes, (key, heading) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
    for index, engine in enumerate(engines):
        places = [at + pitch * (index - (len(engines) - 1) / 2) for at in range(len(widths))]
        samples = [results[f"{width}, {engine}"][key] for width in widths]
        medians = [statistics.median(each) for each in samples]
        below = [median - min(each) for median, each in zip(medians, samples, strict=True)]
        above = [max(each) - median for median, each in zip(medians, samples, strict=True)]
        style = {"color": COLOURS[engine], "label": engine, "error_kw": {"linewidth": 0.8}}
        bars = axes.bar(places, medians, 0.93 * pitch, yerr=[below, above], **style)
        labels = [f"{x:.0f}" if key.endswith("tok_s") else f"{x:.1f}" for x in medians]
        axes.bar_label(bars, labels, fontsize=7)
    axes.set(title=heading, xticks=range(len(widths)), xticklabels=widths, yticks=[])
    axes.spines[["top", "right", "left"]].set_visible(False)
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
figure.suptitle(title)
figure.savefig(sys.argv[3], dpi=100)
