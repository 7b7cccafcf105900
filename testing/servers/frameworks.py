"""How each server is started. The pages in docs/ give the same settings, less those for a CPU."""

import json
import sys
from pathlib import Path
from typing import Any

from completions import MODEL_NAME, Server
from processes import HOST, Stage

MODEL = str(Path(sys.prefix).parent / "model")
MASTER_PORT = 50051
MASTER = f"{HOST}:{MASTER_PORT}"
LENT_BYTES = 512 << 20

VARIABLES = {
    "PYTHONPATH": str(Path(__file__).parent / "on_cpu"),
    "LD_LIBRARY_PATH": f"{sys.prefix}/lib",
    # The servers stand for separate hosts. Shared memory would serve a frozen donor's objects.
    "MC_FORCE_TCP": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": HOST,
    "VLLM_HOST_IP": HOST,
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_NO_USAGE_STATS": "1",
}

# float32 is the fastest on most CPUs, and leaves no room for ties between tokens.
_BOTH = f"--served-model-name {MODEL_NAME} --host {HOST} --dtype float32"
_VLLM = f"""{_BOTH} --max-model-len 1024 --max-num-seqs 4 --enforce-eager
    --kv-cache-memory-bytes {256 << 20} --gpu-memory-utilization 0.05
    --enable-prompt-tokens-details"""
_SGLANG = f"""{_BOTH} --device cpu --attention-backend torch_native --sampling-backend pytorch
    --grammar-backend none --disable-overlap-schedule --max-total-tokens 4096 --context-length 1024
    --page-size 16 --skip-server-warmup --sleep-on-idle --enable-cache-report"""
_HICACHE = """--enable-hierarchical-cache --hicache-ratio 2 --hicache-io-backend direct
    --hicache-mem-layout page_first_direct --hicache-write-policy write_through
    --hicache-storage-backend mooncake --hicache-storage-prefetch-policy wait_complete"""

ADAPTER: dict[str, object] = {
    "type": "plugin",
    "module_path": "kvferry.lmcache",
    "class_name": "L2Adapter",
    "adapter_params": {
        "master_server_addr": MASTER,
        "protocol": "tcp",
        "global_segment_size": LENT_BYTES,
    },
}


def sglang(stage: Stage, port: int, *flags: str, **variables: str) -> Server:
    command = [sys.executable, "-m", "sglang_on_cpu", "--model-path", MODEL, "--port", str(port)]
    process = stage.start(f"sglang-{port}", *command, *_SGLANG.split(), *flags, **variables)
    return Server(port, process)


def sglang_hicache(stage: Stage, port: int) -> Server:
    return sglang(
        stage,
        port,
        *_HICACHE.split(),
        MOONCAKE_MASTER=MASTER,
        MOONCAKE_TE_META_DATA_SERVER="P2PHANDSHAKE",
        MOONCAKE_PROTOCOL="tcp",
        MOONCAKE_GLOBAL_SEGMENT_SIZE=str(LENT_BYTES),
    )


def vllm(stage: Stage, port: int, *flags: str, **variables: str) -> Server:
    command = ["vllm", "serve", MODEL, "--port", str(port), *_VLLM.split(), *flags]
    return Server(port, stage.start(f"vllm-{port}", *command, **variables))


def connector(name: str, role: str = "kv_both", **settings: Any) -> str:
    config = {"kv_connector": name, "kv_role": role, "kv_load_failure_policy": "recompute"}
    return f"--kv-transfer-config={json.dumps(config | settings)}"


def vllm_store(stage: Stage, port: int) -> Server:
    settings = {
        "master_server_address": MASTER,
        "metadata_server": "P2PHANDSHAKE",
        "protocol": "tcp",
        "device_name": "",
        "global_segment_size": LENT_BYTES,
        "local_buffer_size": 16 << 20,
    }
    path = stage.write(f"store-{port}.json", settings)
    flag = connector("MooncakeStoreConnector", kv_connector_extra_config={"lookup_rpc_port": port})
    return vllm(stage, port, flag, MOONCAKE_CONFIG_PATH=path)


def lmcache_in_process(stage: Stage, port: int) -> Server:
    settings = {
        "chunk_size": 256,
        "local_cpu": False,
        "max_local_cpu_size": 0.25,
        "remote_url": f"mooncakestore://{MASTER}/",
        "remote_serde": "naive",
        "pre_caching_hash_algorithm": "sha256_cbor",
        "extra_config": {
            "save_chunk_meta": False,
            "mooncake_master_server_addr": MASTER,
            "local_hostname": "localhost",
            "metadata_server": "P2PHANDSHAKE",
            "protocol": "tcp",
            "global_segment_size": LENT_BYTES,
            "local_buffer_size": 16 << 20,
            "transfer_timeout": 60,
        },
    }
    flag = connector("LMCacheConnectorV1Dynamic", kv_connector_module_path="lmcache_on_cpu")
    return vllm(
        stage, port, flag, LMCACHE_CONFIG_FILE=stage.write(f"lmcache-{port}.yaml", settings)
    )


def lmcache_multi_process(stage: Stage, port: int) -> Server:
    cache_port, http_port = port + 100, port + 200
    command = f"""lmcache server --host {HOST} --port {cache_port} --http-host {HOST}
        --http-port {http_port} --l1-size-gb 0.25 --eviction-policy LRU --no-l1-use-lazy
        --supported-transfer-mode engine_driven"""
    cache = stage.start(f"lmcache-{port}", *command.split(), "--l2-adapter", json.dumps(ADAPTER))
    cache.wait_for_port(http_port)
    address = {"lmcache.mp.host": f"tcp://{HOST}", "lmcache.mp.port": cache_port}
    server = vllm(stage, port, connector("LMCacheMPConnector", kv_connector_extra_config=address))
    return Server(port, server.process, (cache,))
