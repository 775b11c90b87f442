"""Two ranks share a GPU through Shoal's backend."""

import pytest
import torch
import torch.distributed as dist
from gpu_ranks import run_on_gpu

import shoal

SIZE = 1 << 18

# Each takes an output and an input of SIZE elements, and works on the first or on parts of both.
CALLS = {
    "all_reduce": lambda out, x: dist.all_reduce(out, async_op=True),
    "strided all_reduce": lambda out, x: dist.all_reduce(out[::2], async_op=True),
    "broadcast": lambda out, x: dist.broadcast(out, 1, async_op=True),
    "reduce": lambda out, x: dist.reduce(out, 1, async_op=True),
    "all_gather": lambda out, x: dist.all_gather(list(out.chunk(2)), x[: SIZE // 2], async_op=True),
    "all_gather_single": lambda out, x: dist.all_gather_into_tensor(out, x[: SIZE // 2], async_op=True),
    "reduce_scatter": lambda out, x: dist.reduce_scatter(out[: SIZE // 2], list(x.chunk(2)), async_op=True),
    "reduce_scatter_single": lambda out, x: dist.reduce_scatter_tensor(out[: SIZE // 2], x, async_op=True),
    "gather": lambda out, x: dist.gather(
        x[: SIZE // 2], None if dist.get_rank() else list(out.chunk(2)), 0, async_op=True
    ),
    "scatter": lambda out, x: dist.scatter(
        out[: SIZE // 2], None if dist.get_rank() else list(x.chunk(2)), 0, async_op=True
    ),
    "all_to_all": lambda out, x: dist.all_to_all_single(out, x, async_op=True),
    "send": lambda out, x: dist.irecv(out, 0) if dist.get_rank() else dist.isend(x, 1),
}


def keep_gpu_busy():
    torch.cuda._sleep(20_000_000)


def call_and_reuse_input(call, device):
    if device == "cuda":
        keep_gpu_busy()
    x = torch.arange(SIZE, dtype=torch.float32, device=device) + dist.get_rank()
    out = -x
    work = call(out, x)
    del x
    torch.zeros(SIZE, device=device)
    work.wait()
    return out.clone().cpu()


@pytest.mark.parametrize("avoid", [False, True])
def test_calls_behind_a_busy_gpu_match_the_cpu(avoid):
    def body(rank):
        with torch.cuda.stream(torch.cuda.Stream()), shoal.avoid_record_streams(avoid):
            for name, call in CALLS.items():
                assert torch.equal(call_and_reuse_input(call, "cuda"), call_and_reuse_input(call, "cpu")), name

    run_on_gpu(body, 2, "shoal")


def test_an_asynchronous_call_does_not_wait_for_the_gpu():
    def body(rank):
        tensor = torch.ones(SIZE, device="cuda")
        dist.all_reduce(tensor)
        torch.cuda._sleep(2_000_000_000)
        work = dist.all_reduce(tensor, async_op=True)
        assert not torch.cuda.current_stream().query()
        work.wait()
        assert tensor.eq(4).all()

    run_on_gpu(body, 2, "shoal")


@pytest.mark.parametrize("default", [False, True])
def test_the_scope_wins_over_the_default(default, monkeypatch):
    def holds():
        before = torch.cuda.memory_allocated()
        keep_gpu_busy()
        work = dist.all_gather_into_tensor(output, torch.ones(SIZE, device="cuda"), async_op=True)
        held = torch.cuda.memory_allocated() > before
        work.wait()
        assert torch.cuda.memory_allocated() == before
        return held

    def body(rank):
        nonlocal output
        output = torch.empty(2 * SIZE, device="cuda")
        assert holds() == default
        with shoal.avoid_record_streams(not default):
            assert holds() != default
            with shoal.avoid_record_streams(default):
                assert holds() == default
            assert holds() != default
        assert holds() == default

    output = None
    monkeypatch.setenv("SHOAL_AVOID_RECORD_STREAMS", str(int(default)))
    run_on_gpu(body, 2, "shoal")
