"""The benchmark's networks in eager PyTorch, on its fused operators where it has them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def minilm(device: str, dtype: Any) -> Callable[..., Any]:
    width, heads, place = 384, 12, {"device": device, "dtype": dtype}
    words, positions = (nn.Embedding(count, width, **place) for count in (30522, 512))
    sizes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    layers = [[nn.Linear(*size, **place) for size in sizes] for _ in range(6)]
    norms = [nn.LayerNorm(width, **place) for _ in range(13)]

    def run(ids: Any, mask: Any) -> Any:
        x = norms[-1](words(ids) + positions(torch.arange(ids.shape[1], device=device)))
        bias = (1 - mask[:, None, None].to(dtype)) * -10000
        for index, (*projections, merge, up, down) in enumerate(layers):
            qkv = [each(x).unflatten(2, (heads, -1)).transpose(1, 2) for each in projections]
            mixed = functional.scaled_dot_product_attention(*qkv, bias)
            x = norms[2 * index](merge(mixed.transpose(1, 2).flatten(2)) + x)
            x = norms[2 * index + 1](down(functional.gelu(up(x))) + x)
        return x

    return run


def resnet50(device: str, dtype: Any) -> Callable[..., Any]:
    def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> Any:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs)).to(device, dtype).eval()

    stem, blocks, channels = conv(3, 64, 7, 2), [], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(count):
            narrow, stride = 64 << stage, 2 if stage and not block else 1
            shortcut = nn.Identity() if block else conv(channels, 4 * narrow, 1, stride)
            middle = conv(narrow, narrow, 3, stride)
            blocks.append(
                (conv(channels, narrow, 1), middle, conv(narrow, 4 * narrow, 1), shortcut)
            )
            channels = 4 * narrow
    head = nn.Linear(channels, 1000, device=device, dtype=dtype)

    def run(images: Any) -> Any:
        x = functional.max_pool2d(stem(images).relu_(), 3, 2, 1)
        for first, second, third, shortcut in blocks:
            x = third(second(first(x).relu_()).relu_()).add_(shortcut(x)).relu_()
        return head(x.mean((2, 3)))

    return run
