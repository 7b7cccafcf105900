"""GPU addresses, against the stand-in for the CUDA driver, whose memory the host cannot touch."""

import subprocess
from pathlib import Path

STAND_IN = Path(__file__).parents[2] / "testing/testkit/libcuda/main.rs"

SCRIPT = """
import ctypes, sys
from engines import *

cuda, context = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 1) == 0
assert cuda.cuCtxPushCurrent_v2(context) == 0
relaxed = ctypes.c_uint(2)  # The stand-in acts as if a graph were being captured.
assert cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed)) == 0
def allocate():
    addr = ctypes.c_uint64()
    assert cuda.cuMemAlloc_v2(ctypes.byref(addr), ctypes.c_size_t(SIZE)) == 0
    return addr.value

engine, peer, content = start_engine(), start_engine(), pattern(1, 1 << 20)
name, size = name_of(peer), len(content)
source, offered, loose = allocate(), allocate(), allocate()
assert engine.register_memory(source, SIZE) == peer.register_memory(offered, SIZE) == 0
assert engine.write_bytes_to_buffer(source + 1, content, size) == 0
assert engine.transfer_sync_write(name, source + 1, offered + 2, size) == 0
assert engine.transfer_sync_read(name, loose, offered + 2, size) == 0
assert engine.read_bytes_from_buffer(loose, size) == content
"""


def test_gpu_memory_moves_whether_or_not_it_is_registered(python, tmp_path):
    driver = tmp_path / "libcuda.so.1"
    flags = "--edition=2024 --crate-type=cdylib --crate-name=cuda -Cpanic=abort"
    soname = f"-Clink-arg=-Wl,-soname,{driver.name}"
    subprocess.run(["rustc", *flags.split(), soname, STAND_IN, "-o", driver], check=True)
    process = python(SCRIPT, driver)
    assert process.wait() == 0, process.output
