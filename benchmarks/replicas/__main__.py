"""Measures replicas: what Ray costs, what routing saves, or where a front door's limit is."""

import argparse

from benchmarks.replicas.conversations import routing
from benchmarks.replicas.front_door import front_door
from benchmarks.replicas.overhead import overhead

TRIALS = {"overhead": overhead, "routing": routing, "front-door": front_door}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    print(TRIALS[flags.trial](flags.rounds))


if __name__ == "__main__":
    main()
