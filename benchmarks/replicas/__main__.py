"""Measures replicas: what Ray costs, what routing saves, or where a frontend's limit is."""

import argparse

from benchmarks.replicas.conversations import routing
from benchmarks.replicas.frontend import frontend
from benchmarks.replicas.overhead import overhead

TRIALS = {"overhead": overhead, "routing": routing, "frontend": frontend}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    print(TRIALS[flags.trial](flags.rounds))


if __name__ == "__main__":
    main()
