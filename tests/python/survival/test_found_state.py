"""What a program with `run.steps` has not given to `protect` is restored too, or named."""

import copy
import itertools
import warnings

import agent
import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from turn_jobs import STEPS, Job, check

import shoal

DATA = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))


class Schedules(Job):
    def loop(self):
        scheduler = OneCycleLR(self.optimizer, 0.1, total_steps=STEPS + 1)
        for step in self.run.steps(STEPS):
            self.step = step
            self.turn()
            scheduler.step()


class SchedulesEachEpoch(Job):
    fatal = (1, 3, 7)

    def loop(self):
        parts = {"schedulers": [LambdaLR(self.optimizer, lambda epoch: 0.5**epoch)]}
        for end in (3, 6, STEPS):
            for step in self.run.steps(end):
                self.step = step
                self.turn()
            parts["schedulers"][0].step()


class Averages(Job):
    def loop(self):
        average = AveragedModel(self.model)
        for step in self.run.steps(STEPS):
            self.step = step
            self.turn()
            average.update_parameters(self.model)


class GivesItsSchedulers(Job):
    def build(self):
        parts = [StepLR(self.optimizer, 1, 0.9), StepLR(self.optimizer, 1, 0.5)]
        self.state = {"scheduler": torch.optim.lr_scheduler.SequentialLR(self.optimizer, parts, [3])}

    def update(self):
        super().update()
        self.state["scheduler"].step()


class Noisy(Dataset):
    def __init__(self):
        self.own = numpy.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return DATA[index] + torch.rand(()) * self.own.random()


class Stream(IterableDataset):
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        return iter(DATA[self.first :])


class Reads(Job):
    """Shuffles, in epochs of three batches."""

    fatal = (1, 2, 3, 4, 7)

    def loader(self):
        return DataLoader(Noisy(), 2, shuffle=True)

    def batches(self, loader):
        return loader

    def learn(self, rows):
        self.risk("with the batch")
        nn.functional.dropout(self.model(rows)).square().mean().backward()
        self.update()

    def loop(self):
        loader = self.loader()
        while self.run.steps_done < STEPS:
            for step, rows in zip(self.run.steps(STEPS), self.batches(loader), strict=False):
                self.step = step
                self.learn(rows)


class ReadsWithWorkers(Reads):
    fatal = (2, 3, 4)

    def loader(self):
        return DataLoader(Noisy(), 2, shuffle=True, num_workers=1, generator=torch.Generator().manual_seed(3))


class ReadsInLoopsOfItsOwn(Reads):
    def loop(self):
        sampler = DistributedSampler(DATA[:12])
        loader = DataLoader(DATA[:12], 2, sampler=sampler)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for step, rows in zip(self.run.steps(3 * epoch + 3), loader, strict=False):
                self.step = step
                self.learn(rows)


class ReadsForever(Reads):
    fatal = (2, 3, 4, 7)

    def loop(self):
        loader, held_out = self.loader(), DataLoader(DATA, 4, shuffle=True)
        batches = (rows for _ in itertools.count() for rows in loader)
        for step in self.run.steps(STEPS):
            self.step = step
            lingering = iter(held_out)
            self.learn(next(batches) + next(lingering)[:2])


class ReadsAStream(Reads):
    def loader(self):
        return DataLoader(Stream(0), 2)


class PlacesItsStream(Reads):
    def loader(self):
        return DataLoader(Stream(2 * self.run.steps_done), 2)


class SlicesItsData(Reads):
    def loader(self):
        return DataLoader(DATA[2 * self.run.steps_done :], 2)


class SkipsLazily(Reads):
    def loader(self):
        return DataLoader(DATA, 2)

    def batches(self, loader):
        return itertools.islice(loader, self.run.steps_done, None)


class SkipsFirst(SkipsLazily):
    def batches(self, loader):
        batches = iter(loader)
        for _ in range(self.run.steps_done):
            next(batches)
        return batches


class EvaluatesAtItsLoopsEnd(Job):
    """Each death leaves the state of a loop's end, or comes before any."""

    fatal = (1, 3)

    def loop(self):
        for end in (3, STEPS):
            for step in self.run.steps(end):
                self.step = step
                self.turn()
            with torch.no_grad():
                self.run.extra[f"loss {end}"] = self.model(DATA).mean().item()


class ShufflesBetweenLoops(Job):
    fatal = (1, 3, 5)

    def build(self):
        self.state = {"order": torch.Generator().manual_seed(1), "own": numpy.random.default_rng(0)}

    def loop(self):
        own = self.state["own"]
        for end in (4, STEPS):
            order = torch.randperm(8, generator=self.state["order"]) + int(own.integers(30))
            for step in self.run.steps(end):
                self.step = step
                self.model(
                    DATA[order[step]] * torch.rand((), generator=self.state["order"]) * own.random()
                ).sum().backward()
                self.update()
                self.risk()


PROGRAMS = [
    *(ShufflesBetweenLoops, EvaluatesAtItsLoopsEnd, Reads, ReadsWithWorkers, ReadsInLoopsOfItsOwn, ReadsForever),
    *(GivesItsSchedulers, ReadsAStream, PlacesItsStream, SlicesItsData, SkipsFirst),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_killed_job_ends_on_the_same_bits(program):
    check(program)


class ReadsAndSaves(Reads):
    def update(self):
        super().update()
        if self.step == 3:
            self.run.save()


class SavesBetweenLoops(Reads):
    def first_epoch(self):
        return 0

    def build(self):
        self.state = {"scheduler": StepLR(self.optimizer, 1, 0.5)}

    def loop(self):
        loader = DataLoader(DATA[:6], 2, shuffle=True)
        for epoch in range(self.first_epoch(), 3):
            for step, rows in zip(self.run.steps(3 * epoch + 3), loader, strict=False):
                self.step = step
                self.learn(rows)
            self.end_epoch(epoch)

    def end_epoch(self, epoch):
        self.state["scheduler"].step()
        if epoch == 1:
            self.run.save()


class ChangesAfterItsSave(SavesBetweenLoops):
    def end_epoch(self, epoch):
        if epoch < 2:
            super().end_epoch(epoch)
            self.run.save() if epoch == 0 else None
        self.model[0][0].weight.detach().mul_(torch.rand(()))


class StartsAtItsEpoch(SavesBetweenLoops):
    def first_epoch(self):
        return self.run.steps_done // 3


class StartsAfterALastTurn(StartsAtItsEpoch):
    def update(self):
        super().update()
        if self.step == 5:
            self.run.save()

    def end_epoch(self, _):
        pass


@pytest.mark.parametrize(
    "program",
    [ReadsAndSaves, SavesBetweenLoops, ChangesAfterItsSave, StartsAtItsEpoch, StartsAfterALastTurn],
)
def test_a_checkpoint_has_it_too(program, tmp_path):
    assert agent.run(program(tmp_path, dies=False), 2) == agent.run(program(tmp_path, dies=False), 2)


@pytest.mark.parametrize("end", ["limit", "break first", "break last"])
def test_a_longer_job_goes_on_in_the_data(end, tmp_path):
    data = DataLoader(DATA, 2, shuffle=True)

    def job(folder, limit):
        class Longer(Reads):
            def loop(self):
                for step, rows in zip(self.run.steps(limit if end == "limit" else STEPS), data, strict=False):
                    self.step = step
                    if end == "break first" and step == limit:
                        break
                    self.learn(rows)
                    if end == "break last" and step == limit - 1:
                        break
                self.run.save()

        return agent.run(Longer(tmp_path / folder, dies=False), 2)

    job("in two", 3)
    assert job("in two", STEPS) == job("in one", STEPS)


class MakesItsSchedulerLate(Job):
    fatal = ()

    def loop(self):
        for step in self.run.steps(STEPS):
            self.step = step
            self.turn()
            if self.step == 2:
                late = StepLR(self.optimizer, 1)
            if self.step > 2:
                late.step()


class ReadsAhead(SkipsLazily):
    fatal = (4,)

    def batches(self, loader):
        return (first for first, _ in itertools.pairwise(loader))


class ReadsAheadAndDiesAtOnce(ReadsAhead):
    fatal = (1,)


class SkipsInAGenerator(ReadsAhead):
    def batches(self, loader):
        done = self.run.steps_done
        return (rows for index, rows in enumerate(loader) if index >= done)


class Cycles(Reads):
    fatal = ()

    def batches(self, loader):
        return itertools.cycle(loader)


class ReadsOtherData(Reads):
    def loader(self):
        return DataLoader(DATA + agent.attempt(), 2)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (Schedules, "stepped a OneCycleLR that protect was not given"),
        (SchedulesEachEpoch, "stepped a LambdaLR that protect was not given"),
        (MakesItsSchedulerLate, "stepped a StepLR that protect was not given"),
        (Averages, "stepped a AveragedModel that protect was not given"),
        (SkipsLazily, "reads ahead in it or skips"),
        (ReadsAhead, "reads ahead in it or skips, and has not come to what was batch 5"),
        (ReadsAheadAndDiesAtOnce, "reads ahead in it or skips"),
        (SkipsInAGenerator, "reads ahead in it or skips"),
        (Cycles, "as with itertools.cycle"),
        (ReadsOtherData, "does not give the batches that it gave"),
    ],
)
def test_what_cannot_be_restored_is_named(program, message):
    with pytest.raises(agent.JobFailed, match=message):
        agent.run(program(), 2)


def test_ranks_that_read_the_same_batches_go_on_in_another_number():
    assert len(agent.run(Reads(), [3, 2])) == 2


USES = {
    "calls the model": lambda job, _: job.model(DATA),
    "copies the model": lambda job, _: copy.deepcopy(job.model),
    "takes the model's state dict": lambda job, path: torch.save(job.model.state_dict(), f"{path}{dist.get_rank()}"),
    "saves the model": lambda job, path: shoal.save(path, job.model),
}


@pytest.mark.parametrize("use", USES)
def test_code_between_loops_never_gets_a_later_state(use, tmp_path):
    class Epochs(Job):
        fatal = (5,)

        def loop(self):
            for end in (3, STEPS):
                for step in self.run.steps(end):
                    self.step = step
                    self.turn()
                USES[use](self, tmp_path / f"{agent.attempt()}-{end}")

    with pytest.raises(
        agent.JobFailed, match=rf"{use} after run.steps\(3\), but the state that is left is that of step 5"
    ):
        agent.run(Epochs(), 2)
    assert not list(tmp_path.glob("1-*"))


def test_a_second_loop_says_what_a_recovery_would_meet(capfd):
    agent.run(EvaluatesAtItsLoopsEnd(dies=False), 2)
    assert "calls the model between two loops" in capfd.readouterr().err
    agent.run(ShufflesBetweenLoops(dies=False), 2)
    assert "between two loops" not in capfd.readouterr().err


def test_reading_ahead_is_named_before_any_death():
    def body(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ReadsAhead(dies=False)(rank)
        return [str(each.message) for each in caught]

    assert any("reads ahead in a DataLoader" in each for each in agent.run(body, 2)[0])
