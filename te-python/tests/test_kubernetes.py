"""The containers of deploy/kubernetes, run as processes on hosts of their own."""

import signal
import sys
from pathlib import Path

import yaml

MANIFESTS = Path(__file__).parents[2] / "deploy/kubernetes"
SECRET = "sixteen bytes or more"

FETCH = """
import http.client, sys
server = http.client.HTTPConnection(sys.argv[1], timeout=30)
server.request("GET", sys.argv[2])
reply = server.getresponse()
assert reply.status == 200, reply.status
print(reply.read().decode())
"""


def workload(file):
    """The first object's spec, its pod's, and its container."""
    spec = next(yaml.safe_load_all((MANIFESTS / file).read_text()))["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    return spec, spec["template"]["spec"], container


def literals(container):
    return {entry["name"]: entry["value"] for entry in container["env"] if "value" in entry}


class Pod:
    """Does for a container what a kubelet does."""

    def __init__(self, host, container, secret, **overrides):
        self.host, self._container = host, container
        variables = literals(container)
        for entry in container["env"]:
            match entry.get("valueFrom"):
                case {"fieldRef": {"fieldPath": "status.podIP"}}:
                    variables[entry["name"]] = host.address
                case {"secretKeyRef": {"name": "kvferry", "key": key}}:
                    variables[entry["name"]] = secret[key]
        self.process = host.kvferry(*container["args"], **variables | overrides)

    def fetch(self, path, port):
        ports = {entry["name"]: entry["containerPort"] for entry in self._container["ports"]}
        server = f"{self.host.address}:{ports[port]}"
        return self.host.run(sys.executable, "-S", "-c", FETCH, server, path)

    def probe(self, *kinds):
        for kind in kinds:
            self.fetch(**self._container[f"{kind}Probe"]["httpGet"])

    def delete(self):
        self.process.signal(signal.SIGTERM)
        assert self.process.wait() == 0, self.process.output


def test_the_limits_leave_room_for_the_settings():
    def gib(text):
        return int(text.removesuffix("B").removesuffix("Gi"))

    (_, _, master), (_, pod, node) = workload("master.yaml"), workload("node.yaml")
    for container, size in (master, "KVFERRY_INDEX_BUDGET"), (node, "KVFERRY_CAPACITY"):
        assert gib(literals(container)[size]) < gib(container["resources"]["limits"]["memory"])
    hand_over = int(literals(node)["KVFERRY_HAND_OVER_TIMEOUT"].removesuffix("s"))
    assert hand_over + 10 <= pod["terminationGracePeriodSeconds"]
    wait, probe = literals(node)["KVFERRY_START_TIMEOUT"], node["startupProbe"]
    assert int(wait.removesuffix("s")) < probe["periodSeconds"] * probe["failureThreshold"]


def test_the_pods_pass_their_probes_and_a_rollout_keeps_the_objects(hosts, tmp_path):
    client = hosts.add()
    redis = client.spawn("redis-server", "--requirepass", "word", "--save", "", "--dir", tmp_path)
    redis.expect("Ready to accept")
    secret = {"election": f"redis://:word@{client.address}", "secret": SECRET}

    def command(*args):
        process = client.kvferry(
            *args,
            f"--local_server_name={client.address}",
            KVFERRY_MASTER=secret["election"],
            KVFERRY_SECRET=SECRET,
        )
        assert process.wait() == 0, process.output

    def start_node():
        pod = Pod(hosts.add(), node, secret, KVFERRY_CAPACITY="4MiB")
        pod.process.expect("listening on")
        pod.probe("startup", "readiness", "liveness")
        return pod

    (deployment, _, master), (_, _, node) = workload("master.yaml"), workload("node.yaml")
    masters = [Pod(hosts.add(), master, secret) for _ in range(deployment["replicas"])]
    for pod in masters:
        pod.process.expect("listening on")
        pod.probe("readiness", "liveness")
    old = start_node()
    command("put", "key", __file__)

    (leader,) = (pod for pod in masters if pod.fetch("/role", "metrics").strip() == "leader")
    masters.remove(leader)
    leader.delete()
    new = start_node()
    old.delete()
    command("get", "key", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == Path(__file__).read_bytes()

    for pod in masters:
        pod.delete()
    new.probe("liveness")
