"""Random programs of user actions give what one process gives, or are refused by a parameter's name.

FSDP_TEST_PROGRAMS=A:B runs other seeds. `make test-programs` runs 20,000.
"""

import collections
import os
import re
import warnings

import pytest
import torch.distributed as dist
from program_actions import write_program
from program_judge import Verdict, judge, shrink
from twins import factor_every_matrix, run

FIRST, END = map(int, os.environ.get("FSDP_TEST_PROGRAMS", "0:240").split(":"))
# Each job takes every twelfth seed, and has as many of those as its share says.
JOBS = [("shared", 2, range(4)), ("gathered", 2, range(4, 8)), ("gloo", 2, [8]), ("shared", 1, [9])]
JOBS += [("shared", 3, [10]), ("gathered", 4, [11]), ("mirrored", 2, [0]), ("mirrored", 3, [4]), ("mirrored", 4, [8])]
MOST_REFUSED = 0.05
MOST_FAILURES_SHOWN = 5


def try_programs(seeds, folder):
    """Returns the reasons for refusals, and a report on each failure."""
    warnings.simplefilter("ignore")
    refusals, failures = [], []
    for seed in seeds:
        if seed >= seeds[len(seeds) // 2]:
            factor_every_matrix(stacked_share=100 * (seeds.index(seed) % 2))
        program = write_program(seed, dist.get_world_size())
        try:
            verdict, reason = judge(program, folder)
        except Exception as error:
            raise AssertionError(f"The ranks fell out of step in:\n{program}") from error
        if verdict == Verdict.REFUSED:
            refusals.append(re.sub(r"(\w+\.)?(weight|bias|gain)\b|unit '\w+'|the root unit", "_", reason)[:100])
        elif verdict != Verdict.SAME:
            program = shrink(program, verdict, folder)
            reasons = [None] * dist.get_world_size()
            dist.all_gather_object(reasons, judge(program, folder)[1])
            failures.append(f"{verdict.name}\n{program}\n{max(reasons, key=len)}")
            if len(failures) == MOST_FAILURES_SHOWN:
                break
    return refusals, failures


def test_random_programs_match_one_process_or_are_refused(tmp_path):
    refusals, failures, programs = [], [], 0
    for mode, size, share in JOBS:
        seeds = [seed for seed in range(FIRST, END) if seed % 12 in share]
        found = run(lambda seeds=seeds: try_programs(seeds, tmp_path), mode, size, deadline=120 + 2 * len(seeds))
        print(f"{len(seeds)} programs with {mode} weights on {size} ranks:", *found[0][1] or ["no failure"], flush=True)
        programs += len(seeds)
        refusals += found[0][0]
        failures += [f"With {mode} weights on {size} ranks: {failure}" for failure in found[0][1]]
    print(f"{programs} programs: {len(failures)} failed, {len(refusals)} were refused")
    for reason, count in collections.Counter(refusals).most_common():
        print(f"{count:6} {reason}")
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    assert len(refusals) < MOST_REFUSED * programs
