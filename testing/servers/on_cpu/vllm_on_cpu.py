"""vLLM's connector for prefill and decode, which asks for the number of its accelerator."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector

torch.accelerator.current_device_index = lambda: 0


class CpuConnector(mooncake_connector.MooncakeConnector):
    """vLLM looks among its own connectors first, so this one needs another name."""
