"""Mooncake's own store service, on kvferry."""

import sys

import rest
from stores import start_master


def test_its_routes_reach_the_store(spawn):
    master = start_master(spawn).expect("listening on")
    service = rest.Service(spawn, (sys.executable, "-m", "mooncake.mooncake_store_service"), master)
    service.process.expect("REST API started")
    rest.check_objects(service)
    rest.check_mounts(service)
