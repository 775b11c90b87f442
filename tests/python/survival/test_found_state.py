"""What a program with `run.steps` has not given to `protect` is restored too, or named."""

import copy
import itertools
import random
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
from turn_jobs import STEPS, Job, bits, check

import shoal

DATA = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))


class Schedules(Job):
    def loop(self):
        scheduler = OneCycleLR(self.optimizer, 0.1, total_steps=STEPS + 1)
        for step in self.run.steps(STEPS):
            self.step = step
            self.turn()
            scheduler.step()
            if self.step == 4 and self.folder:
                self.run.save()


class SchedulesEachEpoch(Job):
    fatal = (1, 3, 7)

    def loop(self):
        parts = {"schedulers": [LambdaLR(self.optimizer, lambda epoch: 0.5**epoch)]}
        for end in (3, 6, STEPS):
            for step in self.run.steps(end):
                self.step = step
                self.turn()
            parts["schedulers"][0].step()


class Shadow:
    def __init__(self, model):
        self.model, self.values = model, [each.detach().clone() for each in model.parameters()]

    def update(self):
        for own, each in zip(self.values, self.model.parameters(), strict=True):
            own.data.lerp_(each.detach(), 0.5)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


class AveragesAndDraws(Job):
    def loop(self):
        average, shadow, head = AveragedModel(self.model), Shadow(self.model), nn.Linear(6, 1)
        other = torch.optim.Adam(head.parameters())
        own = torch.Generator().manual_seed(dist.get_rank()), random.Random(1), numpy.random.default_rng(2)
        for step in self.run.steps(STEPS):
            self.step = step
            passing = torch.Generator().manual_seed(self.step)
            rows = torch.randn(2, 6, generator=own[0]) * own[1].random() + own[2].random()
            head(self.model(rows + torch.rand((), generator=passing))).square().mean().backward()
            self.update()
            other.step(), other.zero_grad(), shadow.update(), average.update_parameters(self.model)
            self.risk()
        self.run.extra["rest"] = bits([average.state_dict(), shadow.values, head.state_dict()])


class CopiesItsModelAfterProtect(Job):
    def loop(self):
        teacher = copy.deepcopy(self.model)
        for step in self.run.steps(STEPS):
            self.step = step
            with torch.no_grad():
                target = teacher.eval()[0](DATA[:2])
            (self.model(DATA[:2]) - target).square().mean().backward()
            self.update()
            self.risk()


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
        self.state = {"order": torch.Generator().manual_seed(1)}

    def loop(self):
        own = numpy.random.default_rng(0)
        for end in (4, STEPS):
            order = torch.randperm(8, generator=self.state["order"]) + int(own.integers(30))
            for step in self.run.steps(end):
                self.step = step
                self.model(
                    DATA[order[step]] * torch.rand((), generator=self.state["order"]) * own.random()
                ).sum().backward()
                self.update()
                self.risk()


class ZipsAList(Reads):
    def loader(self):
        return DATA[:6].split(2)


class ZipsWhatIsLeft(Reads):
    def loader(self):
        return DATA.view(-1, 2, 6)[self.run.steps_done :]


class SkipsWhatItShuffles(SkipsLazily):
    def loader(self):
        return DataLoader(DATA, 2, shuffle=True)


class PassesItsTurnsOn(Job):
    def loop(self):
        generator = torch.Generator()
        self.fit(self.run.steps(STEPS), lambda: torch.rand((), generator=generator))

    def fit(self, turns, draw):
        schedulers = [StepLR(self.optimizer, 3), StepLR(self.optimizer, 2)]
        average = {name: each.detach().clone() for name, each in self.model.named_parameters()}
        for step in turns:
            self.step = step
            self.model[0][0].weight.detach().mul_(draw())
            self.turn()
            for scheduler in schedulers:
                scheduler.step()
            for name, each in self.model.named_parameters():
                average[name] = average[name].lerp(each.detach(), 0.5)
        self.run.extra["average"] = bits(average)


class SkipsItsLoopWhenDone(Job):
    fatal = (STEPS - 1,)

    def loop(self):
        shadow, self.step = Shadow(self.model), None
        if self.run.steps_done < STEPS:
            for step in self.run.steps(STEPS):
                self.step = step
                self.backward(), self.update(), shadow.update()
        self.risk()
        self.run.extra["average"] = bits(shadow.values)
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)


PROGRAMS = [
    *(ShufflesBetweenLoops, ZipsAList, ZipsWhatIsLeft, SkipsWhatItShuffles, PassesItsTurnsOn, SkipsItsLoopWhenDone),
    *(Schedules, SchedulesEachEpoch, AveragesAndDraws, CopiesItsModelAfterProtect, EvaluatesAtItsLoopsEnd),
    *(Reads, ReadsWithWorkers, ReadsInLoopsOfItsOwn, ReadsForever, ReadsAStream),
    *(PlacesItsStream, SlicesItsData, SkipsLazily, SkipsFirst),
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
        loader = self.loader()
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
    [Schedules, ReadsAndSaves, SavesBetweenLoops, ChangesAfterItsSave, StartsAtItsEpoch, StartsAfterALastTurn],
)
def test_a_checkpoint_has_it_too(program, tmp_path):
    assert agent.run(program(tmp_path, dies=False), 2) == agent.run(program(tmp_path, dies=False), 2)


@pytest.mark.parametrize("data", [DataLoader(DATA, 2, shuffle=True), DATA.split(2)], ids=["loader", "tuple"])
@pytest.mark.parametrize("end", ["limit", "break first", "break last"])
def test_a_longer_job_goes_on_in_the_data(data, end, tmp_path):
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


class IteratesBeforeProtect(Reads):
    fatal = ()

    def build(self):
        self.early = iter(DataLoader(DATA, 2))

    def batches(self, _):
        return self.early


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
        (MakesItsSchedulerLate, "changes `late`, a StepLR that was not in reach as the loop began"),
        (IteratesBeforeProtect, "changes `self.early`, .* older than the run"),
        (ReadsAhead, "reads ahead in it or skips, and has not come to what was batch 5"),
        (ReadsAheadAndDiesAtOnce, "reads ahead in it or skips"),
        (SkipsInAGenerator, "reads ahead in it or skips"),
        (Cycles, "itertools.cycle keeps"),
        (ReadsOtherData, "does not give the batches that it gave"),
    ],
)
def test_what_cannot_be_restored_is_named(program, message):
    with pytest.raises(agent.JobFailed, match=message):
        agent.run(program(), 2)


@pytest.mark.parametrize(("program", "message"), [(AveragesAndDraws, "each rank had its own"), (Reads, None)])
def test_another_number_of_ranks(program, message):
    if message is None:
        assert len(agent.run(program(), [3, 2])) == 2
    else:
        with pytest.raises(agent.JobFailed, match=message):
            agent.run(program(), [3, 2])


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
    agent.run(SchedulesEachEpoch(dies=False), 2)
    assert "between two loops" not in capfd.readouterr().err


def test_reading_ahead_is_named_before_any_death():
    def body(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ReadsAhead(dies=False)(rank)
        return [str(each.message) for each in caught]

    assert any("reads ahead in a DataLoader" in each for each in agent.run(body, 2)[0])
