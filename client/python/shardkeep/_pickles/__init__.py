"""The formats that are pickles: `torch.save` files and DCP's folders."""
