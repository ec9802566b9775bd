"""Builds each model, and makes up inputs for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import networks

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Model:
    module: nn.Module
    # This makes random inputs, given a batch size and one of `sizes`.
    draw: Callable[[int, int], Inputs]
    # Each is the side of a picture or the length of a sequence. If there are several, one file must serve them all.
    sizes: tuple[int, ...]
    pretrained: bool = False
    least_batch: int = 1


def pictures(batch: int, side: int, channels: int = 3) -> Inputs:
    """Returns noise at several scales, as photos have. White noise would give the same features in every picture."""
    layers = (torch.randn(batch, channels, cells, cells) for cells in (1, 3, 8, 24, side))
    return (torch.stack([nn.functional.interpolate(layer, side, mode="bilinear") for layer in layers]).sum(0) / 2,)


def padded_tokens(batch: int, length: int, vocabulary: int) -> Inputs:
    lengths = torch.tensor([length - row % 3 * length // 3 for row in range(batch)])
    mask = (torch.arange(length) < lengths[:, None]).long()
    return torch.randint(min(1000, vocabulary // 2), vocabulary, (batch, length)) * mask, mask


def from_timm(name: str) -> Model:
    """Uses pretrained weights if the name has a tag, as in `resnet50.a1_in1k`, and they can be downloaded."""
    import timm

    pretrained = "." in name
    try:
        module = timm.create_model(name, pretrained=pretrained)
    except OSError:
        module, pretrained = timm.create_model(name), False
    channels, side, _ = module.pretrained_cfg["input_size"]
    return Model(module, partial(pictures, channels=channels), (side,), pretrained)


def from_torchvision(name: str) -> Model:
    from torchvision import models

    is_segmenter = name in models.list_models(models.segmentation)
    options = {"weights_backbone": None} if is_segmenter else {}
    return Model(models.get_model(name, **options), pictures, (299 if name == "inception_v3" else 224,))


def wrap_transformer(module: Any, pretrained: bool) -> Model:
    config = module.config
    if module.main_input_name == "input_ids":
        draw = partial(padded_tokens, vocabulary=config.vocab_size)
        return Model(networks.TextEncoder(module), draw, (128, 37, 9), pretrained, least_batch=3)
    if module.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        draw = partial(pictures, channels=getattr(config, "num_channels", 3))
        return Model(networks.Encoder(module), draw, (side if isinstance(side, int) else side[0],), pretrained)
    if module.main_input_name == "input_values":
        return Model(networks.Encoder(module), lambda batch, size: (torch.randn(batch, size),), (16000,), pretrained)
    raise ValueError(f"no inputs are known for a model that takes {module.main_input_name}")


def from_transformers(model_type: str) -> Model:
    """Uses random weights. A model whose layers are all alike is cut to two of them."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(model_type)
    if "num_hidden_layers" in vars(config) and not {"layer_types", "out_indices", "_out_indices"} & set(vars(config)):
        config.num_hidden_layers = 2
    return wrap_transformer(AutoModel.from_config(config), pretrained=False)


def from_hub(class_name: str, repository: str, **architecture: int) -> Model:
    """Uses pretrained weights if they can be downloaded, and otherwise the same architecture with random ones."""
    import transformers

    model_class = getattr(transformers, class_name)
    try:
        return wrap_transformer(model_class.from_pretrained(repository), pretrained=True)
    except OSError:
        return wrap_transformer(model_class(model_class.config_class(**architecture)), pretrained=False)


NAMED: dict[str, Callable[[], Model]] = {
    "face": lambda: Model(networks.IResNet50(), pictures, (112,)),
    "resnet50": lambda: from_timm("resnet50.a1_in1k"),
    "mobilenetv3": lambda: from_timm("mobilenetv3_large_100.ra_in1k"),
    "efficientnet-b0": lambda: from_timm("efficientnet_b0.ra_in1k"),
    "convnext-t": lambda: from_timm("convnext_tiny.fb_in1k"),
    "deeplabv3": lambda: from_torchvision("deeplabv3_resnet50"),
    "unet": lambda: Model(networks.unet(), pictures, (256,)),
    "vit-b16": lambda: from_hub("ViTForImageClassification", "google/vit-base-patch16-224", num_labels=1000),
    "minilm": lambda: from_hub(
        "BertModel",
        "sentence-transformers/all-MiniLM-L6-v2",
        hidden_size=384,
        num_hidden_layers=6,
        intermediate_size=1536,
    ),
    "lstm": lambda: Model(networks.Tagger(), lambda batch, steps: (torch.randn(batch, steps, 80),), (50,)),
}

CATALOGUES = {"timm": from_timm, "torchvision": from_torchvision, "transformers": from_transformers}


def build(name: str) -> Model:
    catalogue, _, entry = name.partition(":")
    return CATALOGUES[catalogue](entry) if entry else NAMED[name]()
