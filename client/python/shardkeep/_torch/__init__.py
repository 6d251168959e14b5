"""PyTorch's tensors, modules, optimizers and process groups."""
