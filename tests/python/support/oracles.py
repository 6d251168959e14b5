"""PyTorch's own ways to restore a state, as oracles."""

import io

import torch


class Bag:
    """Takes whatever it is given."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def through_torch_save(old, new):
    """Restores each Stateful object of the dict `new` from that of `old`."""
    torch.save({name: part.state_dict() for name, part in old.items()}, file := io.BytesIO())
    file.seek(0)
    for name, state in torch.load(file, weights_only=False).items():
        new[name].load_state_dict(state)
    return new


def contents(job):
    return {name: part.state_dict() for name, part in job.items()}
