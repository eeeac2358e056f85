import argparse
import faulthandler
import math

from . import TARGETS, __doc__, run, run_case

SECONDS_TO_A_HANG = 300
SHARES = {"ops": 3, "module": 1}  # a call of the module takes several times as long


def main():
    parser = argparse.ArgumentParser("python -m support.fuzz", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=10_000, help="shared between the targets")
    parser.add_argument("--case", type=int, help="run only this case, as a failure names it")
    parser.add_argument("--verbose", action="store_true", help="name each case, to find a crash")
    arguments = parser.parse_args()

    def before_case(case):
        faulthandler.dump_traceback_later(SECONDS_TO_A_HANG, exit=True)
        if arguments.verbose:
            print("case", case, flush=True)

    for target in arguments.targets:
        if arguments.case is not None:
            verdicts = run_case(target, arguments.case)
        else:
            share = SHARES[target] / sum(SHARES[each] for each in arguments.targets)
            calls = math.ceil(share * arguments.calls)
            verdicts = run(target, arguments.seed, calls, before_case)
        counts = ", ".join(f"{count} {name}" for name, count in sorted(verdicts.items()))
        print(f"seed {arguments.seed}, {target}: {verdicts.total()} calls: {counts}", flush=True)


main()
