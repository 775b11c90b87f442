"""Makes torchtitan accept a CPU. It needs a device's memory counters, a kernel for attention, and scaled sums."""

import functools
import types

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from torchtitan.tools import utils


class Cpu(types.SimpleNamespace):
    def __getattr__(self, _):
        return lambda *_, **__: None


utils.device_type = "cpu"
utils.device_module = Cpu(
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: {},
    current_device=lambda: 0,
)
utils.get_local_device = functools.partial(torch.device, "cpu")


def divide_after_the_sum(module, factor, stock=FSDPModule.set_gradient_divide_factor):
    """Gloo cannot scale while it sums."""
    stock(module, factor)
    module.set_force_sum_reduction_for_comms(True)


FSDPModule.set_gradient_divide_factor = divide_after_the_sum


def attend(query, key, value, starts, *_, scale, enable_gqa=False, **__):
    document = torch.searchsorted(starts, torch.arange(len(query)), right=True)
    mask = (document[:, None] == document).tril()
    heads = (each.transpose(0, 1).float() for each in (query, key, value))
    return functional.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)


from torchtitan.models.common.attention import attention  # noqa: E402

attention.varlen_attn = attend
