"""Prefill and decode, with kvferry's engine at either end or both, against Mooncake's at both."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import frameworks
from completions import Answer, Prompt, Server, prompt
from findings import Finding, same_tokens
from processes import HOST, Failure, Stage

PROMPTS = [prompt(1), prompt(2, 3)]
LIBRARIES = {"Mooncake": "mooncake/engine.so", "kvferry": "kvferry/_native"}

Fields = dict[str, Any]
_transfers = itertools.count(1)


class Framework(Protocol):
    # Whether a decode server computes the prompt itself if nothing arrives.
    can_decode_alone: bool

    def start(self, stage: Stage, port: int, role: str, **variables: str) -> Server: ...

    def route(self, prefill: Server, transfer: int) -> tuple[Fields, Fields]:
        """What a router adds to the requests for the prefill server and the decode server."""


class Sglang:
    can_decode_alone = False

    def start(self, stage: Stage, port: int, role: str, **variables: str) -> Server:
        flags = f"""--disaggregation-transfer-backend mooncake --disaggregation-mode {role}
            --disaggregation-bootstrap-port {_bootstrap(port)} --disable-radix-cache"""
        return frameworks.sglang(stage, port, *flags.split(), **variables)

    def route(self, prefill: Server, transfer: int) -> tuple[Fields, Fields]:
        fields = {
            "bootstrap_host": HOST,
            "bootstrap_port": _bootstrap(prefill.port),
            "bootstrap_room": transfer,
        }
        return fields, fields


class Vllm:
    can_decode_alone = True

    def start(self, stage: Stage, port: int, role: str, **variables: str) -> Server:
        connector = frameworks.connector(
            "CpuConnector",
            {"prefill": "kv_producer", "decode": "kv_consumer"}[role],
            kv_connector_module_path="vllm_on_cpu",
            kv_connector_extra_config={"mooncake_protocol": "tcp"},
            engine_id=f"engine-{port}",
            # A transfer that fails must not pass for one that worked.
            kv_load_failure_policy="fail",
        )
        variables["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(_bootstrap(port))
        return frameworks.vllm(stage, port, connector, "--no-enable-prefix-caching", **variables)

    def route(self, prefill: Server, transfer: int) -> tuple[Fields, Fields]:
        sends = {"transfer_id": str(transfer), "do_remote_decode": True}
        receives = {
            "transfer_id": str(transfer),
            "do_remote_prefill": True,
            "remote_engine_id": f"engine-{prefill.port}",
            "remote_bootstrap_addr": f"http://{HOST}:{_bootstrap(prefill.port)}",
        }
        return {"kv_transfer_params": sends, "max_tokens": 1}, {"kv_transfer_params": receives}


def check(stage: Stage, framework: Framework) -> Iterator[Finding]:
    servers = {}
    for port, (role, engine) in enumerate(
        itertools.product(("prefill", "decode"), LIBRARIES), 8001
    ):
        switch = {"KVFERRY_SERVE_MOONCAKE": "0"} if engine == "Mooncake" else {}
        servers[role, engine] = framework.start(stage, port, role, **switch)
    for (_, engine), server in servers.items():
        server.process.wait_for_port(server.port)
        loaded = [name for name, file in LIBRARIES.items() if server.process.has_loaded(file)]
        if loaded != [engine]:
            raise Failure(f"a server has loaded {loaded}, not {engine}: see {server.process.log}")

    def answers(sender: str, receiver: str) -> list[Answer]:
        prefill, decode = servers["prefill", sender], servers["decode", receiver]
        return [_ask(framework, prefill, decode, it) for it in PROMPTS]

    theirs, *others = itertools.product(LIBRARIES, repeat=2)
    expected = {answer.prompt: answer for answer in answers(*theirs)}
    for sender, receiver in others:
        yield same_tokens(f"{sender} to {receiver}", answers(sender, receiver), expected)


def _ask(framework: Framework, prefill: Server, decode: Server, prompt: Prompt) -> Answer:
    for_prefill, for_decode = framework.route(prefill, next(_transfers))
    with ThreadPoolExecutor() as threads:
        prefilled = threads.submit(prefill.ask, prompt, for_prefill)
        answer = decode.ask(prompt, for_decode)
        prefilled.result()
    if framework.can_decode_alone and answer.cached_tokens < len(prompt) - 1:
        raise Failure(f"only {answer.cached_tokens} tokens arrived: see {decode.process.log}")
    return answer


def _bootstrap(port: int) -> int:
    return port + 100
