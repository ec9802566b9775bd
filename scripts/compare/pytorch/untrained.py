"""Makes an untrained network behave like a trained one, so that every layer affects its output."""

import torch
from torch import Tensor, nn

from .models import Model

CALIBRATION_BATCH = 8


def vary(name: str, parameter: Tensor) -> None:
    """Replaces a parameter that was initialised to one value, which would hide a mix-up of its elements."""
    value = float(parameter.flatten()[0])
    if name.endswith("bias"):
        parameter.normal_(0, 0.05)
    elif value == 0 and parameter.squeeze().dim() > 1:
        parameter.normal_(0, parameter[0].numel() ** -0.5)
    elif abs(value) < 0.1:
        # Layer scales and last gammas start at about zero, which switches their whole branch off.
        parameter.uniform_(0.1, 0.5)
    else:
        parameter.uniform_(*sorted((0.6 * value, 1.4 * value)))


def randomise(model: Model) -> None:
    """Varies the parameters that start constant, and gives batch norms the statistics of some sample inputs."""
    for name, parameter in model.module.named_parameters():
        if parameter.numel() > 0 and bool((parameter == parameter.flatten()[0]).all()):
            vary(name, parameter)
    norms = [module for module in model.module.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    if not norms:
        return
    for norm in norms:
        norm.train()
        norm.momentum = 1.0
    model.module(*model.draw(CALIBRATION_BATCH, model.sizes[0]))
    for norm in norms:
        norm.eval()
        # So few samples can give a channel almost no variance, and it would then drown the others.
        if norm.running_var is not None:
            norm.running_var += 0.1 * torch.mean(norm.running_var)
