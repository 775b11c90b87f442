"""Loss scaling over shards."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal._C import fsdp as native
from shoal._torch import private
from shoal._torch.dtensors import device_of, engine_groups, local_of


class GradScaler(torch.amp.GradScaler):
    """Loss scaling for float16. If any rank's shard of any gradient overflows, every rank skips the step.

    PyTorch's own class lets ranks disagree when the first parameter is replicated, as a scalar is.
    """

    def __init__(self, device: str | None = None, *args: Any, **kwargs: Any) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        super().__init__(device or (accelerator.type if accelerator else "cpu"), *args, **kwargs)

    @private.unscale_gradients.overridden
    def _unscale(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients = [local_of(parameter.grad) for parameter in parameters if parameter.grad is not None]
        if not allow_fp16 and any(gradient.dtype == torch.float16 for gradient in gradients):
            raise ValueError("shoal: float16 gradients cannot be unscaled. Use float32 weights and mp_policy.")
        meshes = list(dict.fromkeys(each.device_mesh for each in parameters if isinstance(each, DTensor)))
        device = device_of(meshes[0]) if meshes else found_inf.device
        groups = engine_groups((group for mesh in meshes for group in mesh.get_all_groups()), device)
        native.unscale_gradients(gradients, inv_scale, found_inf, groups, device)
        return {found_inf.device: found_inf}
