"""What a recovery restores besides state dicts, and whose state it takes."""

import os
import random
import re

import lessons
import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from trainings import CLOSE, STEPS, Training, check, data_parallel, hybrid, run

import harness
import shoal


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(6, 6), nn.BatchNorm1d(6).eval(), nn.Linear(6, 6)
        self.register_buffer("mask", torch.ones(6), persistent=False)

    def forward(self, x):
        return self.last(self.norm(self.first(x))) * self.mask


def unfreeze(model, optimizer):
    model.first.requires_grad_(True)
    optimizer.add_param_group({"params": list(model.first.parameters()), "lr": 0.05})


CHANGES = {
    "unfreezing": unfreeze,
    "freezing": lambda model, _: model.last.bias.requires_grad_(False),
    "a buffer in place": lambda model, _: model.mask[2:4].zero_(),
    "another buffer": lambda model, _: setattr(model, "mask", torch.arange(6.0)[None]),
    "a mode": lambda model, _: model.norm.train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_no_state_dict_holds_outlives_two_deaths(change):
    def train(seat=None):
        if seat is not None:
            dist.init_process_group("shoal")
        model = Masked()
        model.first.requires_grad_(False)
        if seat is not None:
            shoal.fully_shard(model)
        optimizer = lessons.adamw(model.last.parameters())
        protected = shoal.protect(model, optimizer)
        for step in range(protected.steps_done, STEPS):
            if step == 2:
                CHANGES[change](model, optimizer)
            if (seat, step) in ((1, 4), (2, 5)):
                lessons.die()
            lessons.backward(model, step)
            protected.step()
        return lessons.weights_of(model), [each.requires_grad for each in model.parameters()]

    results = run(shoal.survive(train), 4, doomed=[1, 2])
    torch.testing.assert_close(results[0], harness.run(lambda _: train(), 1, backend=None)[0], **CLOSE)


def test_a_buffer_that_only_the_first_run_fills():
    def fill(module):
        module.mask.fill_(2) if isinstance(module, Masked) else module.reset_parameters()

    def train(seat):
        dist.init_process_group("shoal")
        with torch.device("meta"):
            model = shoal.fully_shard(Masked())
        protected = shoal.protect(model, lessons.adamw(model.parameters()))
        if protected.steps_done == 0:
            shoal.materialize(model, fill)
        for step in range(protected.steps_done, 4):
            if (seat, step) == (1, 2):
                lessons.die()
            lessons.backward(model, step)
            protected.step()
        return model.mask.tolist()

    assert run(shoal.survive(train), 3, doomed=[1]) == [[2] * 6, None, [2] * 6]


def test_phases_recover_one_after_another():
    def train(seat=None):
        if seat is not None:
            dist.init_process_group("shoal")
        model, *share = (lessons.make_model(), 0, 1) if seat is None else data_parallel(lessons.make_model())
        for phase in range(2):
            protected = shoal.protect(model, lessons.adamw([each for each in model.parameters() if each.requires_grad]))
            for step in range(protected.steps_done, STEPS):
                # All three come before the step that the first phase reached, and are no tries of one step.
                if phase == 1 and seat == step - 1 < 3:
                    lessons.die()
                lessons.backward(model, step, *share)
                protected.step()
        return lessons.weights_of(model)

    results = run(shoal.survive(train), 4, doomed=[0, 1, 2])
    torch.testing.assert_close(results[3], harness.run(lambda _: train(), 1, backend=None)[0], **CLOSE)


def test_two_live_runs_are_refused():
    def body(_):
        models = [lessons.shard(lessons.make_model()) for _ in range(2)]
        first, second = (shoal.protect(model, lessons.adamw(model.parameters())) for model in models)
        for model in models:
            lessons.backward(model, 0)
        with pytest.raises(RuntimeError, match="ended when protect was called again"):
            first.step()
        second.step()
        assert (first.steps_done, second.steps_done) == (0, 1)

    harness.run(body, 2)


@pytest.mark.parametrize(("names", "restored"), [(("a", "a"), 3), (("a", "b"), 0)])
def test_state_is_found_by_its_name(names, restored, tmp_path):
    class Renaming(Training):
        def __call__(self, seat):
            self.options = {"name": names[len(self.starts)], "folder": tmp_path / str(len(self.starts))}
            return super().__call__(seat)

    check(run(shoal.survive(Renaming({(1, 3): lessons.die})), 3, doomed=[1]), [(0, 3), (restored, 2)])


def test_a_damaged_folder_does_not_block_memory(tmp_path):
    def damage_and_die():
        (manifest,) = tmp_path.rglob("manifest*")
        manifest.write_bytes(manifest.read_bytes()[:50])
        lessons.die()

    training = Training({(1, 4): damage_and_die}, folder=tmp_path)
    training.after = lambda protected: protected.steps_done == 1 and protected.save()
    check(run(shoal.survive(training), 3, doomed=[1]), [(0, 3), (4, 2)])


def test_a_resumed_run_names_the_settings_that_it_overrode(tmp_path, capfd):
    schedulers = torch.optim.lr_scheduler

    def start(rate, make_scheduler):
        model = lessons.make_model()
        optimizer = shoal.AdamW(model.parameters(), rate)
        protected = shoal.protect(model, optimizer, make_scheduler(optimizer), folder=tmp_path)
        lessons.backward(model, 0)
        protected.step()
        protected.save()

    def body(_):
        for _ in range(2):
            start(0.5, lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 10))
        start(0.25, lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 20))
        with pytest.raises(shoal.CheckpointError, match="that of a CosineAnnealingLR, but protect was given a StepLR"):
            start(0.5, lambda optimizer: schedulers.StepLR(optimizer, 2))

    harness.run(body, 1)
    assert capfd.readouterr().err.splitlines() == [
        f"shoal: going on from step 1 in {tmp_path}",
        f"shoal: going on from step 2 in {tmp_path}; T_max of CosineAnnealingLR is 10 there, not 20; "
        "lr of group 0 is 0.5 there, not 0.25",
    ]


def draws():
    return torch.rand(()).item(), random.random(), numpy.random.rand()


def test_ranks_draw_their_own_numbers_after_the_first_host_is_lost():
    class Drawing(Training):
        def between(self, model):
            if len(self.starts) == 1:
                lessons.seed(dist.get_rank())

        def outcome(self, model):
            return draws()

    training = Drawing({(0, 3): lessons.die, (1, 3): lessons.die}, spread=hybrid)
    results = run(shoal.survive(training), 6, [0, 0, 1, 1, 2, 2], doomed=[0, 1])
    # The new ranks 2 and 3 go on with the generators of those numbers, and the other two take what is left.
    for (_, drawn), old_rank in zip(results[2:], (4, 5, 2, 3), strict=True):
        lessons.seed(old_rank)
        assert drawn == draws()


@pytest.mark.parametrize("savers", [1, 2])
def test_new_ranks_share_no_generator(savers, tmp_path):
    def job(seed):
        model = lessons.make_model()
        lessons.seed(seed)
        return model, lessons.adamw(model.parameters())

    def save(rank):
        shoal.save(tmp_path, *job(rank))
        return draws()

    def load(_):
        shoal.load(tmp_path, *job(99))
        return draws()

    before, after = harness.run(save, savers), harness.run(load, 5)
    assert after[:savers] == before
    assert [len(set(kind)) for kind in zip(*after, strict=True)] == [5, 5, 5]
    assert harness.run(load, 5) == after


def test_the_variables_agree_after_a_shrink():
    class Telling(Training):
        def outcome(self, model):
            return [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]

    results = run(shoal.survive(Telling({(0, 2): lessons.die})), 4, [0, 0, 1, 1], doomed=[0])
    assert [each[1] for each in results[1:]] == [[0, 3, 0, 1], [1, 3, 0, 2], [2, 3, 1, 2]]


def test_a_function_that_protects_nothing_reports_its_recovery_at_once(capfd):
    def train(seat):
        dist.init_process_group("shoal")
        if seat == 1:
            lessons.die()
        dist.barrier()
        os.write(2, b"the function ends\n")

    run(shoal.survive(train), 2, doomed=[1])
    line = r"shoal: rank 1 died; going on from the function's start on 1 rank, after \S+ s"
    assert re.fullmatch(f"{line}\nthe function ends\n", capfd.readouterr().err)


def test_a_forked_child_has_its_own_copy():
    def train(_):
        dist.init_process_group("shoal")
        model = lessons.make_model()
        optimizer = lessons.adamw(model.parameters())
        protected = shoal.protect(model, optimizer)
        weight = model[0][0].weight

        def step():
            lessons.backward(model, protected.steps_done)
            protected.step()
            return [each.detach().clone() for each in (weight, optimizer.state[weight]["exp_avg"])]

        at_fork, (reading, writing) = step(), os.pipe()
        live = weight.data, optimizer.state[weight]["exp_avg"]
        if (child := os.fork()) == 0:
            os.read(reading, 1)
            is_unchanged = all(map(torch.equal, live, at_fork))
            for each in live:
                each.zero_()
            os._exit(0 if is_unchanged else 1)
        later = step()
        os.write(writing, b".")
        assert os.waitpid(child, 0)[1] == 0
        assert all(map(torch.equal, live, later))

    run(shoal.survive(train), 2)
