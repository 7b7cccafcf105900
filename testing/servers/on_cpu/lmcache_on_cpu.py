"""LMCache's in-process connector for vLLM, with torch in place of its CUDA copies."""

from collections.abc import Iterator
from typing import Any

import torch
from lmcache.inprocess.v1 import gpu_connector
from lmcache.inprocess.v1.gpu_connector.gpu_connectors import GPUConnectorInterface
from lmcache.integration.vllm.lmcache_connector_v1 import LMCacheConnectorV1Dynamic

__all__ = ["LMCacheConnectorV1Dynamic"]


class BlockCopier(GPUConnectorInterface):
    """Copies vLLM's blocks whole, so their inner layout does not matter."""

    def __init__(self, config: Any, metadata: Any, *args: Any, **kwargs: Any) -> None:
        self.layers, self.parts, _, heads, head_size = metadata.kv_shape
        self.width = heads * head_size

    def get_shape(self, num_tokens: int) -> torch.Size:
        return torch.Size([self.parts, self.layers, num_tokens, self.width])

    def to_gpu(self, chunk: Any, start: int, end: int, **request: Any) -> None:
        for layer, blocks, saved in _layers(chunk, start, end, request):
            layer[blocks] = saved

    def from_gpu(self, chunk: Any, start: int, end: int, **request: Any) -> None:
        for layer, blocks, saved in _layers(chunk, start, end, request):
            saved.copy_(layer[blocks])

    def batched_to_gpu(self, chunks: Any, starts: Any, ends: Any, **request: Any) -> None:
        for chunk, start, end in zip(chunks, starts, ends, strict=True):
            self.to_gpu(chunk, start, end, **request)

    def batched_from_gpu(self, chunks: Any, starts: Any, ends: Any, **request: Any) -> None:
        for chunk, start, end in zip(chunks, starts, ends, strict=True):
            self.from_gpu(chunk, start, end, **request)


def _layers(
    chunk: Any, start: int, end: int, request: dict[str, Any]
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Each layer, the numbers of the blocks that hold the tokens, and their place in `chunk`."""
    layers = request["kvcaches"]
    block_shape = layers[0].shape[1:]
    block_tokens = block_shape[1]
    blocks = request["slot_mapping"][start:end:block_tokens] // block_tokens
    places = chunk.tensor.view(len(layers), len(blocks), *block_shape)
    return ((layer, blocks, saved) for layer, saved in zip(layers, places, strict=True))


gpu_connector.CreateGPUConnector = BlockCopier
