"""AdamW on the fused kernel, whose step a protected run can take over."""

from collections.abc import Callable
from typing import Any

import torch

from shoal._torch import private
from shoal._torch.dtensors import local_of, placed_like
from shoal._torch.private import lists_its_tensors

_KNOWN = lists_its_tensors(torch.optim.AdamW)


def _fits_kernel(parameter: torch.Tensor) -> bool:
    is_plain = type(local_of(parameter)) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda", "meta")


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments and its state dict. It is fused unless the arguments choose another way.

    Under `shoal.protect` it updates the state where it lies, so that no copy is needed.
    """

    _receiver: Callable[..., None] | None = None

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

    def _can_defer(self) -> bool:
        is_scaled = hasattr(self, "grad_scale") or hasattr(self, "found_inf")
        return (_KNOWN and not is_scaled) and all(
            group["fused"]
            and all(_fits_kernel(each) and not each.is_cuda for each in group["params"] if each.requires_grad)
            for group in self.param_groups
        )

    def _step_into(self, receiver: Callable[..., None]) -> None:
        """A step, with its hooks, that hands each group's settings and tensors to `receiver` and changes none."""
        self._receiver = receiver
        try:
            self.step()
        finally:
            del self._receiver

    if _KNOWN:

        @private.init_group.overridden
        def _list_tensors(
            self,
            group: dict[str, Any],
            params_with_grad: list[Any],
            grads: list[Any],
            exp_avgs: list[Any],
            exp_avg_sqs: list[Any],
            max_exp_avg_sqs: list[Any],
            state_steps: list[Any],
        ) -> Any:
            lists = params_with_grad, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps
            has_complex = private.init_group(super())(group, *lists)
            if self._receiver is not None:
                grads[:] = map(placed_like, grads, params_with_grad)
                numbers = map(float, (group["lr"], *group["betas"], group["weight_decay"], group["eps"]))
                self._receiver(*numbers, group["maximize"], [[local_of(each) for each in tensors] for tensors in lists])
                for tensors in lists:
                    tensors.clear()
            return has_complex
