"""320 convex problems against cvxpy: `python -m benchmarks.studies.solve_accuracy [sets]`.

A fit is judged by the exact risk of the parameters that it returns.
"""

import sys
import warnings

import cvxpy as cp
import numpy as np

from benchmarks.timing import describe_machine, print_table
from references.convex_problems import SETS, problems

EACH, SEED = 32, 2


def judge(problem):
    solution = problem.solve()
    try:
        value, violation = problem.judge(solution.params)
        gap = value / problem.optimum() - 1
    except cp.SolverError:
        print(f"cvxpy failed on {problem}", file=sys.stderr)
        return None
    if gap > 1e-3 or violation > 1e-5 or not solution.converged:
        print(f"{problem}: {solution.status.name}, gap {gap:.1e}", file=sys.stderr)
    return gap, violation, solution.converged


def row(name):
    results = map(judge, (each for each in problems(EACH, SEED) if each.ambiguity == name))
    gaps, violations, converged = map(np.array, zip(*filter(None, results), strict=True))
    is_close = (gaps <= 1e-3) & (violations <= 1e-5)
    is_false = converged & ((gaps > 1e-2) | (violations > 1e-5))
    return name, len(gaps), is_close.sum(), converged.sum(), is_false.sum(), f"{gaps.max():.0e}"


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "solve did not converge")
    print(describe_machine())
    header = ["Set", "Problems", "Within 0.1%", "`converged`", "Falsely so", "Largest gap"]
    print_table(header, map(row, sys.argv[1:] or SETS))
