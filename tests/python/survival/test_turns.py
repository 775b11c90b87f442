"""A job that is killed ends on the bits of one that is not, whatever its turns do."""

import contextlib
import os
from pathlib import Path

import agent
import lessons
import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from turn_jobs import STEPS, Job, check

import harness
import shoal


class ClearsFirst(Job):
    def turn(self):
        self.optimizer.zero_grad()
        self.backward()
        self.risk("before the step")
        self.optimizer.step()
        self.risk()


class ZeroesInPlace(Job):
    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


class Accumulates(Job):
    fatal = (1, 2, 5)

    def update(self):
        if self.step % 3 == 2:
            super().update()


class AccumulatesUnsynced(Accumulates):
    def backward(self):
        self.model.set_requires_gradient_sync(self.step % 3 == 2 or self.step == STEPS - 1)
        super().backward()


class NeverClears(Job):
    fatal = (2, 5)

    def update(self):
        self.optimizer.step()


class WritesInOneTurn(Job):
    """Each death follows the first write of its kind."""

    fatal = (2, 3, 4, 5)

    def turn(self):
        weight = self.model[0][0].weight
        if self.step == 2:
            weight.data[1:2, 3:4].mul_(0.5)
        self.backward()
        if self.step == 3:
            self.model[2].frozen.detach().add_(1)
        self.update()
        if self.step == 4:
            weight.detach().clamp_(-0.1, 0.1)
        if self.step == 5:
            dist.all_reduce(lessons.local(self.optimizer.state[self.model[2].rare]["exp_avg"]))
        self.risk()


class WritesThroughNumpy(Job):
    def update(self):
        super().update()
        lessons.local(self.model[0][0].weight).detach().numpy()[:] *= 0.9


class StepsTwice(Job):
    def build(self):
        self.optimizers = [torch.optim.SGD(self.model[1].parameters(), 0.1, momentum=0.9)]

    def update(self):
        self.optimizer.step()
        self.risk("between")
        self.backward()
        self.optimizers[0].step()
        super().update()


class ScalesAndAverages(Job):
    def build(self):
        average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=0)
        self.state = {"average": average, "plateau": plateau, "scaler": shoal.GradScaler("cpu", growth_interval=2)}

    def turn(self):
        scaler = self.state["scaler"]
        scaler.scale(self.model(torch.randn(2, 6)).square().mean() * (torch.inf if self.step == 3 else 1)).backward()
        scaler.step(self.optimizer)
        scaler.update()
        self.optimizer.zero_grad()
        self.state["plateau"].step(self.step % 3)
        self.state["average"].update_parameters(self.model)
        self.run.extra["scales"] = [*self.run.extra.get("scales", []), scaler.get_scale()]
        self.risk()


class UnfreezesAndCasts(Job):
    fatal = (2, 3, 6)

    def update(self):
        super().update()
        if self.step == 2:
            self.optimizer.add_param_group({"params": [self.model[2].frozen.requires_grad_()], "lr": 0.1})
        if self.step == 4:
            self.model.double()
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def backward(self):
        self.model(torch.randn(2, 6, dtype=self.model[2].rare.dtype)).square().mean().backward()


class Reader:
    def __init__(self):
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def __iter__(self):
        torch.rand(())  # As a DataLoader does.
        return self.rest()

    def rest(self):
        while self.position % 4 != 3:
            self.position += 1
            yield torch.full((2, 6), self.position / 10)
        self.position += 1


class ReadsInEpochs(Job):
    fatal = (1, 3, 4)

    def build(self):
        self.state = {"reader": Reader(), "noise": torch.Generator(), "own": numpy.random.default_rng(0)}

    def loop(self):
        while self.run.steps_done < STEPS:
            for step, rows in zip(self.run.steps(STEPS), iter(self.state["reader"]), strict=False):
                self.step = step
                noise = torch.rand(6, generator=self.state["noise"]) * self.state["own"].random()
                self.model(rows + noise).square().mean().backward()
                self.update()
                self.risk()


class HasCodeBetweenLoops(Job):
    fatal = (2, 3, 7)

    def loop(self):
        self.step = None
        for end in (3, 6, STEPS):
            for step in self.run.steps(end):
                self.step = step
                self.turn()
            self.optimizer.param_groups[0]["lr"] /= 2
            self.model[0][0].weight.detach().mul_(0.9)
            self.model[2].calls += torch.rand(())
            self.risk("between")


class StopsEarly(Job):
    fatal = (2, 3, 5)

    def loop(self):
        for step in self.run.steps(100):
            self.step = step
            self.turn()
            if self.step == 2:
                break
        self.model[0][0].weight.detach().mul_(0.9)
        super().loop()


class InitialisesAfterProtect(Job):
    def loop(self):
        nn.init.normal_(self.model[0][0].weight)
        super().loop()


class DrawsOutsideItsLoops(Job):
    fatal = (1, 4, 6)

    def loop(self):
        data = torch.randn(4, 2, 6)
        for end in (4, STEPS):
            order = torch.randperm(4)
            for step in self.run.steps(end):
                self.step = step
                nn.functional.dropout(self.model(data[order[step % 4]])).square().mean().backward()
                self.update()
                self.risk()


class HoldsPartsOfItsState(Job):
    def make_optimizer(self):
        self.rate = torch.tensor(0.1)
        return torch.optim.Adam(self.model.parameters(), self.rate)

    def build(self):
        self.model[2].gain = 1.0

    def loop(self):
        losses, total = self.run.extra.setdefault("losses", []), self.run.extra.setdefault("total", torch.zeros(()))
        for step in self.run.steps(STEPS):
            self.step = step
            self.model[2].gain *= 0.9
            self.rate.fill_(0.1 / (1 + step))
            losses.append(total.add_(self.backward()).item() * self.model[2].gain)
            self.run.step()
            self.risk()
        assert len(self.run.extra["losses"]) == STEPS


class WithStep(Job):
    """With `run.step`, whose turns Shoal cannot see."""

    def before(self):
        pass

    def after(self):
        pass

    def loop(self):
        for step in range(self.run.steps_done, STEPS):
            self.step = step
            self.before()
            self.risk("before the forward")
            self.backward()
            self.risk("before the step")
            self.run.step()
            self.risk("after the step")
            self.after()


class ClampsAfterStep(WithStep):
    def after(self):
        if self.step != 2:
            self.model[0][0].weight.detach().mul_(0.9)
            self.model[2].calls += 3


class DecaysBeforeForward(WithStep):
    def before(self):
        self.model[0][0].weight.detach().mul_(0.9)
        self.model[2].calls += 3

    def backward(self):
        self.model(torch.randn(2, 6) * self.model[2].calls).square().mean().backward()


class AveragesAndEvaluatesAfterStep(WithStep):
    def build(self):
        self.state = {"average": AveragedModel(self.model), "reader": Reader()}

    def before(self):
        self.state["reader"].position += 1

    def after(self):
        self.state["average"].update_parameters(self.model)
        self.model.eval()
        self.model(torch.ones(2, 6))
        self.model.train()
        self.model[0][0].weight.detach().mul_(0.9)


class MakesItsLoaderAfterProtect(Job):
    def loop(self):
        for rows in torch.utils.data.DataLoader(torch.randn(STEPS, 6)[self.run.steps_done :]):
            self.step = self.run.steps_done
            nn.functional.dropout(self.model(rows)).square().mean().backward()
            self.risk()
            self.run.step()


PROGRAMS = [
    *(Job, ClearsFirst, ZeroesInPlace, Accumulates, AccumulatesUnsynced, NeverClears, WritesInOneTurn),
    *(WritesThroughNumpy, StepsTwice, ScalesAndAverages, UnfreezesAndCasts, ReadsInEpochs, HasCodeBetweenLoops),
    *(StopsEarly, InitialisesAfterProtect, ClampsAfterStep, DecaysBeforeForward, AveragesAndEvaluatesAfterStep),
    *(MakesItsLoaderAfterProtect, DrawsOutsideItsLoops, HoldsPartsOfItsState),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_killed_job_ends_on_the_same_bits(program):
    check(program)


class WritesUnseenOnce(Job):
    def update(self):
        super().update()
        if self.step == 4:
            lessons.local(self.model[0][0].weight).detach().numpy()[:] *= 0.9


class MovesItsLimit(Job):
    def loop(self):
        for step in self.run.steps(self.run.steps_done + STEPS):
            self.step = step
            self.turn()


class DecidesBetweenLoops(Job):
    fatal = (4,)

    def loop(self):
        for end in (3, STEPS):
            for step in self.run.steps(end):
                self.step = step
                self.turn()
            if self.model[2].calls > 3:
                break

    def end(self):
        shoal.protect(self.model, self.optimizer)


class MakesAnotherOptimizer(Job):
    def update(self):
        self.optimizer = lessons.adamw(self.model.parameters())
        super().update()


class Prunes(Job):
    fatal = ()

    def build(self):
        self.model.append(nn.Linear(6, 6).requires_grad_(False))

    def update(self):
        super().update()
        if self.step == 2:
            prune.l1_unstructured(self.model[3], "weight", 0.5)


class DrawsOnBothSidesOfTheStep(WithStep):
    def after(self):
        torch.rand(())


class ReadsWhatItWritesAfterTheStep(DecaysBeforeForward):
    def before(self):
        pass

    def after(self):
        self.model[2].calls += 3


class AveragesInExtra(Job):
    def loop(self):
        total = self.run.extra.get("total", torch.zeros(()))
        for step in range(self.run.steps_done, STEPS):
            self.step = step
            loss = self.backward()
            self.risk()
            self.run.step({"total": total})
            total += loss


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (WritesUnseenOnce, "after step 4 is gone, since tensors were changed in a way that Shoal could not see"),
        (MovesItsLimit, r"was in run.steps\(8\) after step 1, but now asks for run.steps\(9\)"),
        (DecidesBetweenLoops, "has not come back to that loop"),
        (MakesAnotherOptimizer, "a AdamW that protect was not given"),
        (Prunes, "the parameter 3.weight has been added or removed"),
        (DrawsOnBothSidesOfTheStep, "random/cpu could not be restored.*run.steps"),
        (ReadsWhatItWritesAfterTheStep, "inputs are not what they were.*run.steps"),
        (AveragesInExtra, "a tensor in the `extra` of run.step was changed"),
    ],
)
def test_what_cannot_be_restored_is_named(program, message):
    with pytest.raises(agent.JobFailed, match=message):
        agent.run(program(), 2)


class SavesAndGoesOn(Job):
    def update(self):
        super().update()
        if self.step % 3 == 1:
            self.run.save()
        self.model[0][0].weight.detach().mul_(0.9)


def test_a_save_is_a_part_of_its_turn(tmp_path):
    class Stopping(SavesAndGoesOn):
        def risk(self):
            if self.step == 4:
                lessons.die()

    calm = agent.run(SavesAndGoesOn(tmp_path / "calm", dies=False), 2)
    with pytest.raises(agent.JobFailed, match="too many deaths"):
        agent.run(Stopping(tmp_path / "cut"), 2, restarts=0)
    assert agent.run(SavesAndGoesOn(tmp_path / "cut", dies=False), 2) == calm


def test_code_between_loops_is_not_repeated_after_a_checkpoint(tmp_path):
    class Saving(HasCodeBetweenLoops):
        def update(self):
            super().update()
            if self.step == 4:
                self.run.save()

    assert agent.run(Saving(tmp_path, dies=False), 2) == agent.run(Saving(tmp_path, dies=False), 2)


@pytest.mark.parametrize("how", ["break", "cut off", "after run.step"])
def test_no_save_is_lost(how, tmp_path):
    class Saving(Job):
        fatal = (3,)

        def loop(self):
            for step in range(self.run.steps_done, 4) if how == "after run.step" else self.run.steps(STEPS):
                self.step = step
                self.backward()
                if how == "cut off" and self.step == 3 and agent.attempt() == 0:
                    pending.wait()  # noqa: F821
                    [each.unlink() for each in tmp_path.rglob("manifest*") if dist.get_rank() == 1]
                    self.risk()
                self.run.step({"step": self.step + 1})
                if how == "cut off" and self.step == 2:
                    pending = self.run.async_save()
                    with pytest.raises(RuntimeError, match="as its turn of run.steps ends"):
                        pending.wait()
                elif how != "cut off" and self.step == 3:
                    self.risk()
                    self.run.save()
                    break

    agent.run(Saving(tmp_path), 2)
    (saved,) = harness.run(lambda _: shoal.load(tmp_path, lessons.make_model()), 1, backend=None)
    assert saved == {"step": 3 if how == "cut off" else 4}


def bytes_in_memory_files():
    files = {}
    for each in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:shoal-state" in os.readlink(each) or "memfd:shoal-record" in os.readlink(each):
                files[each.stat().st_ino] = 512 * each.stat().st_blocks
    return sum(files.values())


@pytest.mark.parametrize(
    ("loop", "kind", "copies"),
    [("steps", "fused", 0), ("clears first", "fused", 0), ("step", "fused", 0), ("steps", "plain", 1)],
)
def test_how_many_copies_a_run_keeps(loop, kind, copies):
    def train(_):
        agent.init()
        model = shoal.fully_shard(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))))
        optimizer = (shoal.AdamW if kind == "fused" else torch.optim.AdamW)(model.parameters())
        run, most = shoal.protect(model, optimizer), 0
        for step in range(20) if loop == "step" else run.steps(20):
            if loop == "clears first":
                optimizer.zero_grad()
            model(torch.randn(16, 1024)).square().mean().backward()
            optimizer.step() if loop == "clears first" else run.step()
            most = max(most, bytes_in_memory_files() * (step > 16))
        return most / sum(lessons.local(each).numel() for each in model.parameters())

    # The moments take 8 bytes. A logged step needs its gradient there too, and about one byte more.
    assert max(agent.run(train, 2)) < (14 if copies == 0 else 21)


def test_misuse_is_named():
    def body(_):
        model = lessons.make_model()
        optimizer = lessons.adamw(model.parameters())
        unsaveable = Reader()
        unsaveable.position = object()
        for state, error in [
            ({"a": 1}, "lacks state_dict"),
            ({"a/b": Reader()}, "no slash"),
            ({"a": unsaveable}, "cannot hold"),
        ]:
            with pytest.raises((TypeError, ValueError), match=error):
                shoal.protect(model, optimizer, state=state)
        run = shoal.protect(model, optimizer)
        with pytest.raises(ValueError, match="not -1"):
            list(run.steps(-1))
        assert (len(run.steps(3)), list(run.steps(3)), list(run.steps(2)), next(run.steps(5))) == (3, [0, 1, 2], [], 3)

    harness.run(body, 1, backend=None)


def test_a_ranks_own_state_is_not_given_to_another():
    class Own(ReadsInEpochs):
        def build(self):
            super().build()
            self.state["noise"].manual_seed(dist.get_rank())

    with pytest.raises(agent.JobFailed, match=r"state\['noise'\] cannot be restored: each rank had its own"):
        agent.run(Own(), [3, 2])
