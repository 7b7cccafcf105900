"""The plain calls."""


def case_a_key_keeps_its_first_value_until_it_is_replaced(run):
    store, key = run.store, run.key()
    run.see("missing", store.get, key)
    run.see("put", store.put, key, b"first")
    run.see("put again", store.put, key, b"second")
    run.see("kept", run.open().get, key)
    run.see("upsert", store.upsert, key, b"third")
    run.see("replaced", store.get, key)
    run.see("text as a value", store.put, key, "text")
