"""Times Tilewright beside its peers. The status is 1 if a target is missed."""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from functools import partial
from importlib import import_module

from benchmarks import accelerators, first_calls, latency, polybench, startup, tuning
from benchmarks.cases import SUITES
from benchmarks.race import OURS, race

MEANS = {"arrays": {"numpy": (0.85, 5), "numba": (0, 2)}}
"""The least ratio to a peer that a suite should have, and the least geometric mean."""

COMMANDS = {
    "gpu": "benchmarks.gpu.suite",
    "machine-code": "benchmarks.gpu.machine_code",
    "launch-cost": "benchmarks.gpu.launch_cost",
}
"""These have options of their own, and are imported only when asked for."""


def run_suite(suite, only):
    print(f"\n{suite:26}{'ours, ms':>10}{'peer, ms':>10}  {'fastest peer':14}{'ratio':>6}{'target':>8}")
    ratios, met, each = [], True, defaultdict(list)
    for name, case in SUITES[suite].items():
        if not only or any(word in name for word in only):
            times = race(suite, name)
            peer = min(case.peers, key=times.get)
            ratios.append(times[peer] / times[OURS])
            for own in case.peers:
                each[own].append(times[own] / times[OURS])
            met &= ratios[-1] >= case.target
            figures = (
                f"{times[OURS] * 1e3:10.3f}{times[peer] * 1e3:10.3f}  {peer:14}{ratios[-1]:6.2f}{case.target:8.2f}"
            )
            others = "".join(f"  {own} {each[own][-1]:.2f}" for own in case.peers if own != peer)
            print(f"{name:26}{figures}{'  missed' * bool(ratios[-1] < case.target)}{others}", flush=True)
    if ratios:
        print(f"{'geometric mean':62}{statistics.geometric_mean(ratios):6.2f}")
    for own, (least, mean) in MEANS.get(suite, {}).items() if ratios else ():
        found = min(each[own]), statistics.geometric_mean(each[own])
        met &= (is_met := found[0] >= least and found[1] >= mean)
        print(f"beside {own}: at least {found[0]:.2f}, and {found[1]:.2f} in the mean{'  missed' * (not is_met)}")
    return met


def run_limits(title, measure, _):
    print(f"\n{title:46}{'measured':>10}{'limit':>10}")
    rows = list(measure())
    for what, figure, limit in rows:
        print(f"{what:46}{figure:10.3g}{limit:10.3g}{'  missed' * (figure > limit)}")
    return all(figure <= limit for _, figure, limit in rows)


def main():
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        return import_module(COMMANDS[sys.argv[1]]).main(sys.argv[2:])
    usual = [*SUITES, "polybench", "latency", "first-calls", "loading", "callers", "accelerators", *tuning.SUITES]
    known = [*usual, "tvm"]
    epilog = f"For CUDA there are the commands {', '.join(COMMANDS)}, each with a --help of its own."
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__, epilog=epilog)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(known)}; by default all but the last"
    )
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the cases whose names contain one of these")
    parser.add_argument("--against", metavar="FOLDER", help="another checkout, for first-calls to take turns with")
    parser.add_argument("--turns", type=int, default=first_calls.TURNS, help="how often first-calls runs each case")
    parser.add_argument("--seeds", type=int, help="how many searches of each kind the tuning suites run on a case")
    options = parser.parse_args()
    if unknown := set(options.suites).difference(known):
        parser.error(f"there is no suite {min(unknown)}")
    # Each library gets its own choice of kernels, and reuses the memory of the results that it allocates.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(1 << 30), MALLOC_TRIM_THRESHOLD_=str(1 << 31))
    runners = {suite: partial(run_suite, suite) for suite in SUITES} | {
        "polybench": polybench.run_suite,
        "latency": partial(run_limits, "latency, s", latency.measure),
        "first-calls": partial(first_calls.run_suite, against=options.against, turns=options.turns),
        "loading": partial(run_limits, "loading", startup.measure_loading),
        "callers": partial(run_limits, "several threads calling MiniLM", startup.measure_callers),
        "accelerators": accelerators.run_suite,
        **{name: partial(tuning.run_suite, name, seeds=options.seeds) for name in tuning.SUITES},
        "tvm": tuning.run_beside_tvm,
    }
    met = [runners[suite](options.only) for suite in options.suites or usual]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
