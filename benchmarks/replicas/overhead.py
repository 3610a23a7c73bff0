"""One replica behind Ray beside the direct server, on the same cores."""

from functools import partial

from benchmarks.harness import SMOL, Figures, alternate, markdown, serving


def _measure(*flags: str) -> Figures:
    """Each starts anew, or an idle Ray would slow the direct server too."""
    with serving(SMOL, *flags) as server:
        return server.bench("solo,chat") | {"ready": server.ready_s}


def overhead(rounds: int) -> str:
    contenders = {"Direct": _measure, "One replica": partial(_measure, "--replicas", "1")}
    results = alternate(contenders, rounds)
    for figures in results.values():
        direct = results["Direct"]["chat.output_tok_s"]
        figures["share"] = 100 * figures["chat.output_tok_s"] / direct
    columns = {
        "chat.output_tok_s": "`chat`, tokens/s",
        "share": "% of direct",
        "solo.decode_tok_s": "`solo`, tokens/s",
        "ready": "Ready, s",
    }
    return markdown(results, columns)
