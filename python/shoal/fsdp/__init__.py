"""Fully sharded data parallel training, with the interface of PyTorch's FSDP2."""

from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from shoal._torch import private as _private
from shoal.fsdp._adamw import AdamW
from shoal.fsdp._api import fully_shard, replicate
from shoal.fsdp._early_steps import backward_and_step
from shoal.fsdp._grad_scaler import GradScaler
from shoal.fsdp._materialize import materialize
from shoal.fsdp._microbatches import microbatches
from shoal.fsdp._module import FSDPModule, register_fsdp_forward_method
from shoal.fsdp._statistics import Statistics, TimeSummary, statistics, time_summary
from shoal.fsdp._summon import summon_full_params

__all__ = [
    "AdamW",
    "CPUOffloadPolicy",
    "FSDPModule",
    "GradScaler",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "Statistics",
    "TimeSummary",
    "backward_and_step",
    "fully_shard",
    "materialize",
    "microbatches",
    "register_fsdp_forward_method",
    "replicate",
    "statistics",
    "summon_full_params",
    "time_summary",
]

_private.check()
