"""AdamW on the fused kernel, whose step a protected run can take back."""

from typing import Any

import torch

from shoal._torch.dtensors import local_of


def _fits_kernel(parameter: torch.Tensor) -> bool:
    is_plain = type(local_of(parameter)) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda", "meta")


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments and its state dict. It is fused unless the arguments choose another way.

    Under `shoal.protect` a fused step on the CPU needs no copy of the state.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._choose_kernels()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._choose_kernels()

    def _choose_kernels(self) -> None:
        for group in self.param_groups:
            is_open = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
            if is_open and all(_fits_kernel(each) for each in group["params"] if each.requires_grad):
                group["fused"] = True
                # That kernel wants the count beside the parameter, and a loaded one may not be.
                for each in group["params"]:
                    if "step" in (state := self.state.get(each, {})):
                        state["step"] = state["step"].to(each.device, torch.float32)
