"""Nodes as plain processes, which find each other through Leases."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

from support.server import ok
from support.waiting import eventually

NAMESPACE = "nodes"


def members(node):
    return sorted(member["address"] for member in ok(node.call("GET", "cluster"))["nodes"])


def placements(node, tables):
    return tuple((status["maintainer"], *status["owners"]) for status in map(node.status, tables))


def addresses(nodes):
    return sorted(node.address for node in nodes)


class Cluster:
    """`nodes` lists those that have joined and not left. `config` is for those that join next."""

    def __init__(self, new_server, kubernetes, kubeconfig):
        self.new_server, self.kubernetes, self.kubeconfig = new_server, kubernetes, kubeconfig
        self.name, self.secret = f"test-{secrets.token_hex(4)}", secrets.token_hex(16)
        self.nodes, self.config = [], None

    def new_node(self, role="all", secret=None, env=None, **options):
        flags = ["--cluster", self.name, "--kubeconfig", self.kubeconfig, "--role", role]
        env = {"MEMWAL_CLUSTER_SECRET": secret or self.secret} | (env or {})
        if tls := options.get("tls"):
            flags += ["--tls-ca", tls.authority]
        return self.new_server(*flags, "--gc-grace", "5s", config=self.config, env=env, **options)

    def join(self, count=1, **options):
        new = [self.new_node(**options) for _ in range(count)]
        with ThreadPoolExecutor() as pool:
            self.nodes.extend(list(pool.map(lambda node: node.start(), new)))
        self.agree()
        return new

    def leave(self, node):
        assert node.terminate() == 0
        self.nodes.remove(node)
        self.agree()

    def agree(self, nodes=None):
        """Waits until each of the nodes lists them all, and no other."""
        nodes = nodes or self.nodes
        eventually(lambda: all(members(node) == addresses(nodes) for node in nodes))

    def settle(self, *tables):
        """Waits until every node knows that the tables' creator has let go of them.

        It does so after it has answered, and the others learn of it when they next list the Leases.
        """
        eventually(lambda: len(self.leases()) == len(self.nodes))
        eventually(lambda: len({placements(node, tables) for node in self.nodes}) == 1)

    def leases(self):
        selection = ["--namespace", NAMESPACE, "--selector", f"memwal/cluster={self.name}"]
        return json.loads(self.kubernetes.kubectl("get", "leases", *selection, "-ojson"))["items"]
