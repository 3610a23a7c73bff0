"""Memory while a model loads: python -m benchmarks.load_memory MODEL"""

import sys

from benchmarks.harness import WIDTHS, Figures, markdown, serving


def measure(model: str, width: str) -> Figures:
    with serving(model, "--quantization", WIDTHS[width]) as server:
        peak, after = server.peak_resident_mb(), server.memory_mb("VmRSS")
        return {"peak": peak, "after": after, "ready": server.ready_s}


if __name__ == "__main__":
    results = {width: measure(sys.argv[1], width) for width in WIDTHS}
    print(markdown(results, {"peak": "Peak, MB", "after": "Once loaded, MB", "ready": "Ready, s"}))
