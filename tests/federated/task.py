"""The model and the training that the federated jobs share."""

import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
        )


def train(model, site):
    """Returns the number of steps, which differs between sites 1 and 2."""
    optimizer, draw = torch.optim.SGD(model.parameters(), 0.05), torch.Generator().manual_seed(site)
    for _ in range(1 + 2 * site):
        optimizer.zero_grad()
        batch = torch.randn(8, 3, generator=draw)
        (model.layers(batch) - batch[:, :1]).square().mean().backward()
        optimizer.step()
    return 1 + 2 * site
