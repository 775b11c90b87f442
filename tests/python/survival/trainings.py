"""Jobs whose ranks recover among themselves, as under Slurm, and their comparison with one process."""

import socket
from datetime import timedelta

import lessons
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import harness
import shoal

STEPS = 7
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def run(body, size, hosts=None, **arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}

    def env(rank):
        return job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}

    return harness.run(body, size, backend=None, env=env, hosts=hosts, **arguments)


def data_parallel(model):
    return lessons.shard(model), dist.get_rank(), dist.get_world_size()


class Training:
    """`faults` has what happens to a rank of the first world before a step: {(rank, step): action}."""

    def __init__(
        self, faults, *, spread=data_parallel, optimizer=lessons.adamw, backend="shoal", timeout=60, **options
    ):
        self.faults, self.spread, self.optimizer, self.options = faults, spread, optimizer, options
        self.backend, self.timeout, self.starts = backend, timedelta(seconds=timeout), []

    def between(self, model):
        pass

    def outcome(self, model):
        return lessons.weights_of(model)

    def after(self, run):
        pass

    def __call__(self, seat):
        dist.init_process_group(self.backend, timeout=self.timeout)
        model, share, shares = self.spread(lessons.make_model())
        optimizer = self.optimizer([each for each in model.parameters() if each.requires_grad])
        self.faults.pop((seat, f"run {len(self.starts)}"), lambda: None)()
        run = shoal.protect(model, optimizer, lessons.schedule(optimizer), **self.options)
        self.starts.append((run.steps_done, dist.get_world_size()))
        assert run.extra == ({"after": run.steps_done - 1} if run.steps_done else {})
        for step in run.steps(STEPS):
            self.between(model)
            self.faults.pop((seat, step), lambda: None)()
            lessons.backward(model, step, share, shares)
            run.step({"after": step})
            self.after(run)
        return self.starts, self.outcome(model)


def check(results, starts, **reference):
    survivors = [each for each in results if each is not None]
    assert [each[0] for each in survivors] == [starts] * starts[-1][1]
    for _, weights in survivors:
        torch.testing.assert_close(weights, lessons.alone(STEPS, **reference), **CLOSE)


def hybrid(model):
    return lessons.shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size() // 2, 2))), *data_shares()


def data_shares():
    return dist.get_rank(), dist.get_world_size()
