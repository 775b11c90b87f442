"""Jobs whose ranks recover among themselves, as under Slurm, against one process."""

import os
import signal
import time
from pathlib import Path

import lessons
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from trainings import CLOSE, STEPS, Training, check, data_parallel, hybrid, run

import harness
import shoal
from namespaces import UnavailableError, network

OPTIMIZERS = {
    "adamw": lessons.adamw,
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters, 0.02),
}


@pytest.mark.parametrize(("name", "victim"), [("adamw", 0), ("sgd", 1), ("adafactor", 2)])
def test_the_others_go_on(name, victim, capfd):
    training = Training({(victim, 4): lessons.die}, optimizer=OPTIMIZERS[name])
    check(run(shoal.survive(training), 3, doomed=[victim]), [(0, 3), (4, 2)], make_optimizer=OPTIMIZERS[name])
    assert capfd.readouterr().err.split(", after")[0] == f"shoal: rank {victim} died; going on from step 4 on 2 ranks"


def test_a_model_on_the_meta_device_is_restored_into_the_engines_memory():
    def spread(model):
        if dist.get_world_size() == 2:
            with torch.device("meta"):
                model = lessons.make_model()
        return data_parallel(model)

    class Watching(Training):
        def between(self, model):
            files = [None] * dist.get_world_size()
            dist.all_gather_object(files, file_at(lessons.local(model[0][0].weight).data_ptr()))
            assert len(set(files)) == 1

    def file_at(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            first, end = (int(each, 16) for each in line.split()[0].split("-"))
            if first <= address < end:
                assert "memfd" in line
                return line.split()[4]
        return None

    check(run(shoal.survive(Watching({(2, 3): lessons.die}, spread=spread)), 3, doomed=[2]), [(0, 3), (3, 2)])


def test_down_to_one_rank_with_a_death_during_recovery():
    training = Training({(0, 2): lessons.die, (3, "run 1"): lessons.die, (1, 5): lessons.die})
    check(run(shoal.survive(training), 4, doomed=[0, 1, 3]), [(0, 4), (2, 2), (5, 1)])


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
@pytest.mark.parametrize("engine", ["ddp", "flat"])
def test_other_engines_and_backends(backend, engine):
    def spread(model):
        if engine == "ddp":
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        else:
            model[2].rare.requires_grad_(False)
            lessons.shard(model, use_orig_params=False)
        return model, dist.get_rank(), dist.get_world_size()

    class Probed(Training):
        def outcome(self, model):
            return model(torch.ones(1, 6)).detach()

    results = run(shoal.survive(Probed({(1, 3): lessons.die}, spread=spread, backend=backend)), 3, doomed=[1])
    undisturbed = run(shoal.survive(Probed({}, spread=spread, backend=backend)), 2)
    assert results[0][0] == [(0, 3), (3, 2)]
    torch.testing.assert_close(results[0][1], undisturbed[0][1], **CLOSE)


def tensor_parallel(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    for block in list(model)[:2]:
        parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return lessons.shard(model, mesh=mesh["data"]), mesh.get_local_rank("data"), mesh.size(0)


@pytest.mark.parametrize("spread", [hybrid, tensor_parallel])
def test_a_mesh_keeps_a_multiple_of_its_ranks(spread):
    def body(seat):
        try:
            return shoal.survive(multiple_of=2)(Training({(1, 3): lessons.die}, spread=spread))(seat)
        except SystemExit as dismissal:
            assert (seat, dismissal.code) == (3, 0)
            return None

    check(run(body, 4, doomed=[1]), [(0, 4), (3, 2)])


def test_a_frozen_rank_is_killed(tmp_path, capfd):
    def freeze():
        (tmp_path / "process").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

    def body(seat):
        try:
            return shoal.survive(Training({(0, 3): freeze}, timeout=3))(seat)
        finally:
            assert not os.path.exists(f"/proc/{(tmp_path / 'process').read_text()}")

    check(run(body, 3, doomed=[0]), [(0, 3), (3, 2)])
    assert "rank 0 did not answer, and was killed" in capfd.readouterr().err


def test_a_rank_that_is_only_busy_is_waited_for():
    training = Training({(0, 3): lessons.die, (1, 3): lambda: time.sleep(4)})
    check(run(shoal.survive(training), 3, doomed=[0]), [(0, 3), (3, 2)])


@pytest.mark.parametrize("hosts", [None, [0, 1, 2]])
def test_an_error_of_the_program_is_not_retried(hosts):
    def body(seat):
        training = Training({(1, 2): lambda: 1 / 0}, redundancy=1 if hosts else 0)
        with pytest.raises(ZeroDivisionError if seat == 1 else dist.DistBackendError) as caught:
            shoal.survive(training)(seat)
        assert caught.match("division" if seat == 1 else "rank 1 raised an error")
        assert training.starts == [(0, 3)]

    run(body, 3, hosts)


def test_an_error_is_not_retried_when_it_has_destroyed_the_groups():
    def body(seat):
        training = Training({(1, 2): lambda: 1 / 0})

        def tidy():
            try:
                training(seat)
            except ZeroDivisionError:
                dist.destroy_process_group()
                time.sleep(1)
                raise

        with pytest.raises(ZeroDivisionError if seat == 1 else RuntimeError):
            shoal.survive(tidy)()
        assert training.starts == [(0, 2)]

    run(body, 2)


def test_a_host_that_ends_outside_any_group():
    """Once before the groups are made, and once after their last call."""

    def body(seat):
        training, runs = Training({}, redundancy=1), []

        def function():
            runs.append(os.environ["WORLD_SIZE"])
            if seat == 3:
                lessons.die()
            result = training(seat)
            if seat == 2:
                time.sleep(0.5)
                lessons.die()
            return result

        result = shoal.survive(function)()
        assert runs == ["4", "3", "2"]
        return result

    results = run(body, 4, [0, 1, 2, 3], doomed=[2, 3], deadline=50)  # Less than the group's timeout.
    check(results, [(0, 3), (STEPS, 2)])


@pytest.mark.parametrize("seat_that_dies", [0, 2])
def test_a_death_while_the_others_form_the_group_costs_no_timeout(seat_that_dies):
    def body(seat):
        def function():
            if seat == seat_that_dies:
                time.sleep(0.5)
                lessons.die()
            return training(seat)

        training = Training({}, timeout=600)
        return shoal.survive(function)()

    check(run(body, 3, doomed=[seat_that_dies]), [(0, 2)])


def test_a_mismatch_is_not_retried():
    def body(seat):
        training = Training({(1, 2): lambda: dist.all_reduce(torch.ones(1))})
        with pytest.raises(dist.DistBackendError, match="mismatch"):
            shoal.survive(training)(seat)
        assert training.starts == [(0, 2)]

    run(body, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_ranks": 3}, "rank 0 died, so the job has 2 ranks, and needs at least 3"),
        ({"tries": 2}, "step 3 has now been tried 2 times"),
    ],
)
def test_the_limits_end_the_job(options, message):
    def body(seat):
        with pytest.raises(dist.DistBackendError, match=message):
            shoal.survive(**options)(Training({(3, 2): lessons.die, (0, "run 1"): lessons.die}))(seat)

    run(body, 4, doomed=[0, 3])


@pytest.mark.parametrize("route", ["in place", "data", "one element", "hook"])
def test_weights_that_the_program_writes_are_written_once(route):
    def decay(model):
        weight = model[0][0].weight
        if route == "one element":
            element = weight.data[1:2, 3:4]
            element.mul_(0.9)
        else:
            (weight.data if route == "data" else weight.detach()).mul_(0.9)

    def with_hook(parameters):
        optimizer = lessons.adamw(parameters)
        optimizer.register_step_post_hook(lambda *_: parameters[0].detach().mul_(0.9))
        return optimizer

    make = with_hook if route == "hook" else lessons.adamw
    training = Training({(0, 3): lessons.die, (1, 4): lessons.die}, optimizer=make)
    training.between = training.between if route == "hook" else decay
    results = run(shoal.survive(training), 4, doomed=[0, 1])
    check(results, [(0, 4), (3, 3), (4, 2)], make_optimizer=make, between=training.between)


def lose_host(*ranks, step=5):
    return {(rank, step): lessons.die for rank in ranks}


@pytest.mark.parametrize("lost", [[0, 1], [3]])
def test_redundancy_survives_a_host(lost):
    # The copy of step 4 travels behind step 5, of which none is made.
    training = Training(lose_host(*lost), redundancy=2)
    results = run(shoal.survive(training), 4, [0, 0, 1, 2], doomed=lost)
    check(results, [(0, 4), (4, 4 - len(lost))])


def test_a_process_among_several_hosts_needs_no_redundancy():
    check(run(shoal.survive(Training(lose_host(0))), 4, [0, 0, 1, 1], doomed=[0]), [(0, 4), (5, 3)])


def test_a_replica_stands_in_for_a_host():
    results = run(shoal.survive(Training(lose_host(2, 3), spread=hybrid)), 4, [0, 0, 1, 1], doomed=[2, 3])
    check(results, [(0, 4), (5, 2)])


def test_more_than_was_protected(tmp_path, capfd):
    def without_a_folder(seat):
        with pytest.raises(shoal.CheckpointError, match="the state of rank 2 after step 5 is gone"):
            shoal.survive(Training(lose_host(2)))(seat)

    run(without_a_folder, 3, [0, 1, 2], doomed=[2])
    training = Training(lose_host(2), folder=tmp_path)
    training.after = lambda run: run.save() if run.steps_done == 2 else run.steps_done == STEPS - 1 and run.async_save()
    check(run(shoal.survive(training), 3, [0, 1, 2], doomed=[2]), [(0, 3), (3, 2)])
    assert f"rank 2 was lost; going on from step 3 in {tmp_path} on 2 ranks" in capfd.readouterr().err
    check(run(shoal.survive(training), 1), [(STEPS, 1)])


@pytest.mark.parametrize(("hosts", "cut", "going_on"), [(3, 0, [1, 2]), (2, 1, [0])])
def test_only_one_side_of_a_partition_goes_on(hosts, cut, going_on):
    def body(seat):
        net.enter(seat)
        training = Training({(cut, 5): lambda: net.cut_off(cut)}, redundancy=2)
        if seat in going_on:
            return shoal.survive(training)(seat)
        with pytest.raises(dist.DistBackendError, match=f"only 1 of the job's {hosts} hosts"):
            shoal.survive(training)(seat)
        return None

    os.environ["SHOAL_PEER_TIMEOUT"] = "2"
    try:
        with network(hosts) as net:
            results = run(body, hosts)
    except UnavailableError as error:
        pytest.skip(str(error))
    finally:
        del os.environ["SHOAL_PEER_TIMEOUT"]
    check(results, [(0, hosts), (4, len(going_on))])


def test_a_host_dies_between_namespaces():
    def body(seat):
        net.enter(seat // 2)
        return shoal.survive(Training(lose_host(0, 1), redundancy=2))(seat)

    try:
        with network(3) as net:
            results = run(body, 6, doomed=[0, 1])
    except UnavailableError as error:
        pytest.skip(str(error))
    check(results, [(0, 6), (4, 4)])


def test_misuse_is_named():
    def body(rank):
        model = lessons.shard(lessons.make_model())
        optimizer = lessons.adamw(model.parameters())
        with pytest.raises(RuntimeError, match="Call init_process_group inside"):
            shoal.survive(print)()
        with pytest.raises(ValueError, match="at least 1"):
            shoal.survive(tries=0)(print)()
        with pytest.raises(TypeError, match="step it yourself"):
            shoal.protect(model, optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)).step()
        run = shoal.protect(model, optimizer)
        lessons.backward(model, 0)
        with pytest.raises(TypeError, match="extra"):
            run.step({"object": object()})
        assert (run.steps_done, len(optimizer.state)) == (0, 0)
        run.step()
        with pytest.raises(ValueError, match="no folder"):
            run.save()

    harness.run(body, 2)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}, {"foreach": True}])
def test_adamw_has_the_state_dict_and_the_numbers_of_torchs(options):
    kinds = shoal.AdamW, torch.optim.AdamW
    models = [lessons.make_model() for _ in kinds]
    optimizers = [kind(model.parameters(), 0.01, **options) for kind, model in zip(kinds, models, strict=True)]
    for step in range(4):
        for model, optimizer in zip(models, optimizers, strict=True):
            lessons.backward(model, step)
            optimizer.step()
            optimizer.zero_grad()
        if step == 1:
            optimizers[0].load_state_dict(lessons.copy.deepcopy(optimizers[1].state_dict()))
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers))
    torch.testing.assert_close(*map(lessons.weights_of, models))
    assert bool(optimizers[0].param_groups[0]["fused"]) == ("foreach" not in options)
