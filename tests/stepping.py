"""Made-up steps of training, for the tests of patches and following."""

import torch


def cloned(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def stepped(tensors, seed, share=0.02):
    """A copy in which about `share` of the elements have had their lowest bit flipped."""
    generator, new = torch.Generator().manual_seed(seed), cloned(tensors)
    for tensor in new.values():
        lowest = tensor.view(-1).view(torch.uint8)[:: tensor.itemsize]
        lowest ^= (torch.rand(lowest.shape, generator=generator) < share).to(torch.uint8)
    return new


def blank(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
