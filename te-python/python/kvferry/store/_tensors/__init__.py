"""The calls on PyTorch tensors. Only the functions that need torch import it."""
