"""Writes colibri's containers from the description of their format, with none of coli's code."""

import shutil

import safetensors.torch
import torch

LARGEST = {8: 127, 4: 7, 2: 1}


def pack(weights, bits, group=None):
    """Codes, scales, and the weights as they were rounded."""
    groups = weights.reshape(-1, group or weights.shape[1])
    scales = (groups.abs().amax(1, keepdim=True) / LARGEST[bits]).clamp(min=1e-8)
    integers = (groups / scales).round()
    if bits == 8:
        codes = integers.to(torch.int8).view(torch.uint8)
    else:
        digits = (integers.long() + 2 ** (bits - 1)).reshape(-1, 8 // bits)
        codes = (digits << torch.arange(0, 8, bits)).sum(1).to(torch.uint8)
    return codes.ravel(), scales.ravel(), (integers * scales).view_as(weights)


def quantised(tensors, body):
    """The container's tensors, and the rounded weights. `body` gives the bits and group for a name."""
    stored, rounded = {}, dict(tensors)
    for name, weights in tensors.items():
        if weights.ndim == 1 or name.endswith("mlp.gate.weight"):
            stored[name] = weights
        else:
            eight_bits = "embed_tokens" in name or "lm_head" in name or ".indexer." in name
            stored[name], stored[f"{name}.qs"], rounded[name] = pack(
                weights, *(8,) if eight_bits else body(name)
            )
    return stored, rounded


def write(stored, source, folder, per_file=37):
    """Files are cut anywhere, so some experts and scales straddle two."""
    folder.mkdir()
    names = sorted(stored)
    for number, first in enumerate(range(0, len(names), per_file)):
        part = {name: stored[name] for name in names[first : first + per_file]}
        safetensors.torch.save_file(part, folder / f"out-{number:05}.safetensors")
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    return folder
