"""SGLang's server, with torch in place of the CUDA calls between its device and host pools.

A host pool is indexed by page, layer and token of the page; a device's layer by token.
"""

import runpy

from sglang.srt.mem_cache.pool_host import common, mha
from torch import Tensor


def to_host(
    src_ptrs: list[Tensor],
    dst_ptrs: list[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    """The sources are every layer's keys, and then every layer's values."""
    pages, tokens = dst_indices // page_size, dst_indices % page_size
    layers = iter(src_ptrs)
    for pool in dst_ptrs:
        for layer in range(pool.shape[1]):
            pool[pages, layer, tokens] = next(layers)[src_indices]


def to_device(
    src_ptrs: list[Tensor],
    dst_ptrs: list[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    pages, tokens = src_indices // page_size, src_indices % page_size
    for pool, layer in zip(src_ptrs, dst_ptrs, strict=True):
        layer[dst_indices] = pool[pages, layer_id, tokens]


# Outside the guard, because the scheduler's process imports this module again.
common._cuda_host_register = lambda *args, **kwargs: None
mha.transfer_kv_all_layer_direct_lf_pf = to_host
mha.transfer_kv_per_layer_direct_pf_lf = to_device

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
