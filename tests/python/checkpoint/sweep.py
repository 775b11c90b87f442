"""Takes a tiny model of every family in the installed transformers in and out, and compares with transformers' own.

usage: sweep.py [CLASS...]

Fails if any family comes out wrong without an error, or if under 95% of all families match.
"""

import json
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import pytest
import transformers
from families import Refused, check_family
from tiny_models import families, tiny_config


def outcome(name):
    try:
        kind = getattr(transformers, name)
        config = tiny_config(kind)
    except Exception as error:
        return "not built", error
    with tempfile.TemporaryDirectory() as folder:
        try:
            check_family(kind, config, Path(folder))
        except Refused as refusal:
            return refusal.args
        except (Exception, pytest.fail.Exception) as error:
            return "WRONG", error
    return "matches", ""


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    tasks = families()
    names, totals = sys.argv[1:] or list(tasks), {}
    for name in names:
        verdict, reason = outcome(name)
        totals.setdefault(tasks.get(name, "other"), Counter())[verdict] += 1
        if verdict != "matches":
            print(f"{verdict}: {name}: {' '.join(str(reason).split())[-300:]}", flush=True)
    totals["all"] = sum(totals.values(), Counter())
    for task, counts in totals.items():
        print(f"{task}: {json.dumps(counts)}")
    share = totals["all"]["matches"] / len(names)
    print(f"{share:.1%} of {len(names)} families of transformers {transformers.__version__} match both ways")
    return int(totals["all"]["WRONG"] > 0 or share < 0.95)


if __name__ == "__main__":
    sys.exit(main())
