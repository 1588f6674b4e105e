"""Gives the round loop one interface to a `torch.nn.Module` and to a dict of NumPy arrays."""
