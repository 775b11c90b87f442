"""A program with places for a subclass to fill in, and the check that kills change nothing in it."""

import random

import agent
import lessons
import numpy
import torch
import torch.distributed as dist

import shoal

STEPS = 8


class Job:
    """A subclass is a program. It calls `risk` wherever rank 1 is to die once, in each step of `fatal`."""

    fatal = (1, 4)

    def __init__(self, folder=None, dies=True):
        self.folder, self.dies, self.state, self.optimizers = folder, dies, {}, []

    def make_optimizer(self):
        return lessons.adamw([each for each in self.model.parameters() if each.requires_grad])

    def build(self):
        pass

    def risk(self, place="turn"):
        if self.dies and dist.get_rank() == 1 and self.step in self.fatal:
            agent.die_once(f"{place}-{self.step}")

    def backward(self):
        rows = torch.randn(2, 6) * random.random() + float(numpy.random.rand())
        (loss := self.model(rows).square().mean()).backward()
        return loss.detach()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def turn(self):
        self.backward()
        self.update()
        self.risk()

    def loop(self):
        for step in self.run.steps(STEPS):
            self.step = step
            self.turn()

    def end(self):
        pass

    def __call__(self, rank):
        agent.init()
        self.model = lessons.shard(lessons.make_model())
        self.optimizer = self.make_optimizer()
        lessons.seed(rank)
        self.build()
        self.run = shoal.protect(self.model, [self.optimizer, *self.optimizers], state=self.state, folder=self.folder)
        self.loop()
        self.end()
        states = [each.state_dict() for each in (self.model, self.optimizer, *self.optimizers)]
        states += [each.state_dict() for each in self.state.values() if hasattr(each, "state_dict")]
        rest = self.run.extra, self.run.steps_done, torch.rand(()), random.random(), numpy.random.rand()
        return agent.attempt(), bits([states, rest])


def bits(value):
    if isinstance(value, torch.Tensor):
        own = lessons.local(value).detach()
        return str(own.dtype), own.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    return [bits(item) for item in value] if isinstance(value, list | tuple) else value


def check(program, folder=None):
    calm = agent.run(program(folder and folder / "calm", dies=False), 2)
    killed = agent.run(program(folder and folder / "killed"), 2)
    assert killed[0][0] >= len(program.fatal)
    assert [each[1] for each in killed] == [each[1] for each in calm]
