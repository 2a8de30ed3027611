"""A node signs in to the Kubernetes API server in each way that kubeconfigs and pods have."""

import base64
import json
import shutil
import sys

import pytest

from support.certificates import Authority
from support.cluster import NAMESPACE, members
from support.waiting import eventually

PLUGIN = """
import json, os, sys
assert json.loads(os.environ["KUBERNETES_EXEC_INFO"])["kind"] == "ExecCredential"
print(json.dumps({"status": {"token": sys.argv[1] + os.environ["REST"]}}))
"""
# As kubectl writes it. The other user has a way of signing in that memwal lacks.
KUBECONFIG = """
apiVersion: v1
kind: Config
current-context: ours
clusters:
- name: test
  cluster:
    server: {server}
    certificate-authority-data: {authority}
contexts:
- name: theirs
  context: {{cluster: test, user: theirs}}
- name: ours
  context:
    cluster: test
    namespace: {namespace}
    user: ours
users:
- name: theirs
  user:
    auth-provider: {{name: oidc}}
- name: ours
  user: {user}
"""


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


@pytest.fixture
def token(kubeconfig):
    with open(kubeconfig) as file:
        return json.load(file)["users"][0]["user"]["token"]


@pytest.fixture
def node_with(cluster, kubernetes, tmp_path):
    def node_with(user, authority=kubernetes.authority):
        cluster.kubeconfig = tmp_path / "kubeconfig"
        values = {"server": kubernetes.url, "authority": encoded(authority), "namespace": NAMESPACE}
        cluster.kubeconfig.write_text(KUBECONFIG.format(user=json.dumps(user), **values))
        return cluster.new_node()

    return node_with


def plugin(*arguments, **env):
    return {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", *arguments],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "interactiveMode": "Never",
    }


@pytest.mark.parametrize("way", ["token file", "plugin", "certificate"])
def test_a_kubeconfig_signs_in(cluster, kubernetes, node_with, token, tmp_path, way):
    (tmp_path / "token").write_text(token + "\n")
    shutil.copy(kubernetes.directory / "client.key", tmp_path)
    binding = ["rolebinding", cluster.name, "--role=memwal", "--user=client"]
    kubernetes.kubectl("create", *binding, "--namespace", NAMESPACE)
    users = {
        "token file": {"tokenFile": "token"},
        "plugin": {"exec": plugin(PLUGIN, token[:9], REST=token[9:])},
        "certificate": {
            "client-certificate-data": encoded(kubernetes.directory / "client.pem"),
            "client-key": "client.key",
        },
    }
    node = node_with(users[way]).start()
    assert members(node) == [node.address]
    assert len(cluster.leases()) == 1


def test_a_token_that_has_been_revoked_is_read_again(
    cluster, kubernetes, node_with, token, tmp_path
):
    kubectl = [cluster.name, "--namespace", NAMESPACE]
    kubernetes.kubectl("create", "serviceaccount", *kubectl)
    account = f"--serviceaccount={NAMESPACE}:{cluster.name}"
    kubernetes.kubectl("create", "rolebinding", *kubectl, "--role=memwal", account)
    (tmp_path / "token").write_text(kubernetes.kubectl("create", "token", *kubectl))
    node = node_with({"tokenFile": "token"}).start()
    (tmp_path / "token").write_text(token)
    kubernetes.kubectl("delete", "serviceaccount", *kubectl)
    eventually(lambda: "Unauthorized" in node.log)
    before = cluster.leases()
    eventually(lambda: cluster.leases() != before, 20)


def test_a_pod_signs_in_with_its_service_account(cluster, kubernetes, new_server, token, tmp_path):
    account = tmp_path / "run/secrets/kubernetes.io/serviceaccount"
    account.mkdir(parents=True)
    (account / "token").write_text(token)
    (account / "namespace").write_text(NAMESPACE)
    shutil.copy(kubernetes.authority, account / "ca.crt")
    env = {
        "MEMWAL_CLUSTER_SECRET": cluster.secret,
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(kubernetes.port),
    }
    node = new_server("--cluster", cluster.name, env=env)
    # Only the node sees this mount.
    mount = ["sh", "-c", 'mount --bind "$0" /var/run && exec "$@"', tmp_path / "run"]
    node.wrapper = ["unshare", "--map-root-user", "--mount", *mount]
    assert members(node.start()) == [node.address]
    assert len(cluster.leases()) == 1


@pytest.mark.parametrize(
    ("user", "cause"),
    [
        ({"token": "wrong"}, "Unauthorized"),
        ({"tokenFile": "no-such-file"}, "no-such-file"),
        ({"exec": plugin("raise SystemExit('not signed in')")}, "not signed in"),
        ({"auth-provider": {"name": "oidc"}}, "auth-provider"),
    ],
    ids=["wrong token", "missing file", "failing plugin", "unknown way"],
)
def test_a_failure_to_sign_in_names_its_cause(node_with, user, cause):
    node = node_with(user)
    assert node.run(30) == 1
    assert cause in node.log.partition("error: ")[2], node.log


def test_a_server_that_the_authority_has_not_signed_is_refused(node_with, token, tmp_path):
    node = node_with({"token": token}, Authority(tmp_path).issue().authority)
    assert node.run(30) == 1
    assert "certificate" in node.log.partition("error: ")[2], node.log
