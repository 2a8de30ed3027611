"""A real Kubernetes API server on etcd, with RBAC. There is no kubelet, so no pod ever runs."""

import json
import os
import secrets
import subprocess

import requests

from support.waiting import eventually, free_ports


class ApiServer:
    def __init__(self, directory):
        self.directory = directory
        self.port, self.etcd_port, self.peer_port = free_ports(3)
        self.url = f"https://127.0.0.1:{self.port}"
        self.authority = directory / "authority.pem"
        self.token = secrets.token_hex(16)
        self.admin = self.write_kubeconfig("admin", "default", self.token)
        # Nothing of the user's own clusters, plugins or caches is in reach.
        self.env = {"PATH": os.environ["PATH"], "HOME": str(directory), "KUBECONFIG": self.admin}
        self.etcd = self.process = None
        (directory / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.make_certificates()

    def run(self, *command, input=None):
        result = subprocess.run(
            command, input=input, env=self.env, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def kubectl(self, *arguments, input=None):
        return self.run("kubectl", "--kubeconfig", self.admin, *arguments, input=input)

    def helm(self, *arguments):
        return self.run("helm", "--kubeconfig", self.admin, *arguments)

    def make_certificates(self):
        def make(name, *options):
            key, certificate = self.directory / f"{name}.key", self.directory / f"{name}.pem"
            command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
            self.run(
                *command, "-subj", f"/CN={name}", "-keyout", key, "-out", certificate, *options
            )

        make("authority", "-addext", "keyUsage=keyCertSign")
        signed = ["-CA", self.authority, "-CAkey", self.directory / "authority.key"]
        extensions = ["subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"]
        make("server", *signed, *(f"-addext={extension}" for extension in extensions))
        make("client", *signed, "-addext=basicConstraints=CA:FALSE")

    def write_kubeconfig(self, user, namespace, token):
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        context = {"cluster": "test", "user": user, "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path = self.directory / f"{namespace}-{user}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return str(path)

    def kubeconfig(self, account, namespace):
        """The path of a kubeconfig with the rights of a ServiceAccount."""
        token = self.kubectl("create", "token", account, "--namespace", namespace, "--duration=24h")
        return self.write_kubeconfig(account, namespace, token.strip())

    def spawn(self, program, flags):
        command = [program, *(f"--{name}={value}" for name, value in flags.items())]
        with open(self.directory / "output", "a") as output:
            return subprocess.Popen(
                command, stdout=output, stderr=output, env=self.env, cwd=self.directory
            )

    def start(self):
        """After `stop` it comes back on the same port, with all that it held."""
        clients, peers = (f"http://127.0.0.1:{port}" for port in (self.etcd_port, self.peer_port))
        etcd = {
            "data-dir": "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        api_server = {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "secure-port": self.port,
            # A loopback address may be advertised only if it is not published as an endpoint.
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/24",
            "tls-cert-file": "server.pem",
            "tls-private-key-file": "server.key",
            "client-ca-file": "authority.pem",
            "token-auth-file": "tokens.csv",
            "anonymous-auth": "false",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": "server.pem",
            "service-account-signing-key-file": "server.key",
        }
        self.etcd = self.spawn("etcd", etcd)
        self.process = self.spawn("kube-apiserver", api_server)
        eventually(self.is_ready, 180)

    def is_ready(self):
        for process in (self.etcd, self.process):
            assert process.poll() is None, (self.directory / "output").read_text()[-3000:]
        headers = {"authorization": f"Bearer {self.token}"}
        try:
            url = f"{self.url}/readyz"
            return requests.get(url, headers=headers, verify=self.authority, timeout=5).ok
        except (requests.ConnectionError, requests.Timeout):
            return False

    def stop(self):
        for process in (self.process, self.etcd):
            if process:
                process.kill()
                process.wait()
