"""A stand-in for SGLang's host pool, whose constructor needs a GPU's pool."""

from typing import Any

import torch

PAGE_TOKENS = 16
PAGES = 24
LAYERS = 4
TOKEN_VALUES = 576


class HostPool:
    """Pages of KV cache in one tensor, which starts with bytes that follow from `seed`.

    `parts` is 2 for a model with separate keys and values, and 1 for MLA. With `layer_first`, the
    layers of a page lie apart.
    """

    page_size = PAGE_TOKENS

    def __init__(self, *, parts: int, layer_first: bool, seed: int) -> None:
        self.layer_first = layer_first
        pieces, layers_in_piece = (LAYERS, 1) if layer_first else (1, LAYERS)
        shape = (parts * pieces, PAGES, PAGE_TOKENS * layers_in_piece * TOKEN_VALUES)
        generator = torch.Generator().manual_seed(seed)
        self.kv_buffer = torch.randint(1 << 15, shape, dtype=torch.int16, generator=generator)

    def move_to(self, allocator: Any) -> None:
        self.allocator, old = allocator, self.kv_buffer
        self.kv_buffer = allocator.allocate(old.shape, old.dtype).copy_(old)

    def get_page_buffer_meta(self, indices: torch.Tensor) -> tuple[list[int], list[int]]:
        """The address and size of each piece of the pages that hold the tokens at `indices`."""
        pages = (indices[::PAGE_TOKENS] // PAGE_TOKENS).tolist()
        pieces = [piece for page in pages for piece in self.kv_buffer[:, page]]
        return [piece.data_ptr() for piece in pieces], [piece.nbytes for piece in pieces]


def tokens_of(pages: list[int]) -> torch.Tensor:
    return torch.cat([torch.arange(PAGE_TOKENS) + page * PAGE_TOKENS for page in pages])
