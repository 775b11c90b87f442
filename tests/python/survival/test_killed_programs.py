"""The engine's random programs, as the turns of a run that is killed at random moments, end on the undisturbed bits.

SURVIVAL_TEST_PROGRAM_KILLS=N goes on until there have been N kills; `make test-kills` makes 1,000.
"""

import dataclasses
import os
import random
import re
import signal
import time
import warnings
from collections import Counter
from pathlib import Path

import agent
import torch
import torch.distributed as dist
from program_sides import Shoal
from program_writer import write_program
from turn_jobs import bits

import shoal

KILLS = int(os.environ.get("SURVIVAL_TEST_PROGRAM_KILLS", "24"))
FIRST_SEED = int(os.environ.get("SURVIVAL_TEST_FIRST_SEED", "0"))
KILLS_IN_A_PROGRAM = 4
# These replace the objects that protect was given, or keep state where it was not given any: in hooks, in a setting of
# the engine, or in memory that two tensors share.
BEYOND_THE_RUN = re.compile(
    r"optimizer = |model\.extra|^hook\(|keep_weights_after|"
    r"P\.data(, Q\.data)? = (fitting|kept)|transposed|save\(|load\("
)
OPTIMIZERS = [
    lambda parameters: shoal.AdamW(parameters, 0.01, eps=1e-3),
    lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.5),
]


class Turns:
    """A turn has some of the program's lines, and then trains. What its lines name lasts only as long as it does."""

    def __init__(self, seed, ranks, seconds=None):
        self.seed, self.seconds, program = seed, seconds, write_program(seed, ranks)
        self.layout = dataclasses.replace(program.layout, share_memory="")
        lines = [statement for action, statement in program.lines if not BEYOND_THE_RUN.search(action)]
        self.turns = [lines[first : first + 3] for first in range(0, len(lines) + 6, 3)]

    def doom(self, step):
        """Each try is killed at a random moment from a random turn on, which may fall into the next recovery."""
        chance = random.Random(f"{self.seed} {agent.attempt()}")
        victim, first = chance.randrange(dist.get_world_size()), agent.attempt() * len(self.turns) // KILLS_IN_A_PROGRAM
        is_due = self.seconds and agent.attempt() < KILLS_IN_A_PROGRAM and dist.get_rank() == victim and step >= first
        if is_due and agent.once(f"kill{agent.attempt()}"):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + chance.random() * 1.5 * self.seconds)

    def __call__(self, _):
        warnings.simplefilter("ignore")
        shoal.replace("fsdp")
        agent.init(seconds=10)
        side = Shoal(self.layout, dist.get_world_size(), Path(os.environ["TEST_RUN_DIRECTORY"]))
        model, _ = side.build()
        optimizer = OPTIMIZERS[self.seed // 2 % 2](model.parameters())
        if self.seed % 5 == 0:
            self.doom(0)
        run, times, scope = shoal.protect(model, optimizer), [], side.scope
        for step in run.steps(len(self.turns)):
            self.doom(step)
            began = time.perf_counter()
            side.scope = scope | {"model": model, "optimizer": optimizer, "kept": {}}
            ending = ["optimizer.step(); optimizer.zero_grad()", "optimizer.step(); optimizer.zero_grad(False)"]
            for statement in (*self.turns[step], "reshard(model)", f"train(model, {step})", ending[self.seed % 7 == 0]):
                self.execute(side, statement)
            times.append(time.perf_counter() - began)
        side.reshard(model)
        state = [
            model.state_dict(),
            model.shift,
            optimizer.state_dict(),
            [each.requires_grad for each in model.parameters()],
        ]
        return agent.attempt(), sorted(times or [0])[len(times) // 2], bits(state)

    @staticmethod
    def execute(side, statement):
        """Many random statements raise, and do so in every try."""
        try:
            side.execute(statement)
        except (dist.DistError, shoal.CheckpointError):
            raise
        except Exception:
            return


def test_killed_programs_end_on_the_same_bits():
    tally, wrong = Counter(), []
    for seed in range(FIRST_SEED, FIRST_SEED + 3 * KILLS):
        if tally["kills"] >= KILLS:
            break
        ranks, env = 2 + (seed % 8 == 7), {"SHOAL_SHARED_WEIGHTS": "0"} if seed % 2 else {}
        try:
            calm = agent.run(Turns(seed, ranks), ranks, env=env)
        except agent.JobFailed as failure:
            tally["fail with no kill"] += 1
            print(seed, str(failure).splitlines()[-1][:200])
            continue
        try:
            killed = agent.run(Turns(seed, ranks, calm[0][1]), ranks, env=env)
        except agent.JobFailed as failure:
            assert "CheckpointError" in str(failure), (seed, failure)
            tally["refused"] += 1
            print(seed, str(failure).splitlines()[-1][:200])
            continue
        tally.update(programs=1, kills=killed[0][0])
        if [each[2] for each in killed] != [each[2] for each in calm]:
            wrong.append((seed, str(Turns(seed, ranks).layout), Turns(seed, ranks).turns))
    print(dict(tally))
    assert wrong == [], "\n".join(map(str, wrong))
    assert tally["kills"] >= KILLS
    assert tally["refused"] + tally["fail with no kill"] <= 1 + 0.05 * tally["programs"]
