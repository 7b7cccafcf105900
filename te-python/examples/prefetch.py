"""Prefetches the pages of many requests, with eight gets in flight.

Start a master with `kvferry master`, then run `python prefetch.py [MASTER_HOST:PORT]`.
"""

import ctypes
import sys

from kvferry.store import MooncakeDistributedStore, MooncakeHostMemAllocator

IN_FLIGHT, REQUESTS, PAGES, PAGE = 8, 32, 16, 64 << 10

master = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
store = MooncakeDistributedStore()
if store.setup("127.0.0.1", "P2PHANDSHAKE", 64 << 20, 16 << 20, "auto", "", master) != 0:
    sys.exit("setup failed")

requests = [[f"request-{n}/page-{page}" for page in range(PAGES)] for n in range(REQUESTS)]
for keys in requests:
    assert store.put_batch(keys, [key.encode().ljust(PAGE) for key in keys]) == 0

# One slot of pages for each get in flight.
pool = MooncakeHostMemAllocator().alloc(IN_FLIGHT * PAGES * PAGE)
assert store.register_buffer(pool, IN_FLIGHT * PAGES * PAGE) == 0
free = [[pool + (n * PAGES + page) * PAGE for page in range(PAGES)] for n in range(IN_FLIGHT)]

context = store.create_async_context(IN_FLIGHT)
running, hits = {}, 0
while requests or running:
    while requests and free:
        keys, slot = requests.pop(), free.pop()
        running[context.submit(keys, slot, [PAGE] * PAGES)] = keys, slot
    token, results = context.wait_any()
    keys, slot = running.pop(token)
    for key, address, result in zip(keys, slot, results, strict=True):
        hits += result == 0 and ctypes.string_at(address, PAGE).rstrip() == key.encode()
    free.append(slot)

store.close()
print(f"prefetched {hits} of {REQUESTS * PAGES} pages")
