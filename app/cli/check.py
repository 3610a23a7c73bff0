"""`hotslot check`: prints each finding as it comes."""

from llm.settings import EngineSettings

_VERDICTS = {True: "ok", False: "MISMATCH", None: ""}


def check(settings: EngineSettings) -> bool:
    """Prints the checks of one model. Returns whether all passed."""
    from llm.check.report import check_model  # Imports torch, which takes seconds.

    verdicts = []
    for subject, text, verdict in check_model(settings):
        print(f"{subject:10}{_VERDICTS[verdict]:10}{text}", flush=True)
        verdicts.append(verdict)
    passed = False not in verdicts
    print("All checks passed." if passed else "A check failed.")
    return passed
