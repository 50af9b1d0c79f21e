"""The files in deploy/kubernetes, sent to a real API server on loopback. No pod is ever run."""

import copy
import http.client
import json
import ssl
import subprocess
from contextlib import ExitStack, closing

import pytest
import trustme

from tests.support.deploy import MANIFESTS, documents, pod
from tests.support.proxy import ROOT, eventually, free_port

PROGRAMS = ROOT / ".venv-kubernetes/bin"
NAMESPACE = "restricted"
_TOKEN = "test-token"
_COLLECTIONS = {"NetworkPolicy": "networkpolicies"}
each_file = pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)


class ApiServer:
    def __init__(self, port, authority):
        self._port = port
        self._context = ssl.create_default_context()
        authority.configure_trust(self._context)

    def send(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {_TOKEN}", "Content-Type": "application/json"}
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, context=self._context)
        with closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def is_ready(self):
        try:
            return self.send("GET", "/readyz")[0] == 200
        except OSError:
            return False

    def try_to_create(self, document):
        """It gives the server's complaint, which is empty if it would create the object."""
        version, kind = document["apiVersion"], document["kind"]
        group = "api" if version == "v1" else "apis"
        collection = _COLLECTIONS.get(kind, f"{kind.lower()}s")
        path = f"/{group}/{version}/namespaces/{NAMESPACE}/{collection}"
        status, text = self.send("POST", f"{path}?dryRun=All&fieldValidation=Strict", document)
        return "" if status == 201 else text


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("kubernetes"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{_TOKEN},tester,1,system:masters\n")
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peer,
    }
    api_server = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": pem,
        "tls-private-key-file": pem,
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": "test",
        "service-account-key-file": pem,
        "service-account-signing-key-file": pem,
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the default one
    }
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("wb"))
        for name, flags in ("etcd", etcd), ("kube-apiserver", api_server):
            command = [PROGRAMS / name, *(f"--{flag}={value}" for flag, value in flags.items())]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
        server = ApiServer(port, authority)
        eventually(server.is_ready, patience=120)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": NAMESPACE, "labels": labels}}
        assert server.send("POST", "/api/v1/namespaces", namespace)[0] == 201
        yield server


def pod_of(path):
    spec = copy.deepcopy(pod(path))
    # KServe would make a container of the model's entry, with an image of its own choosing.
    if model := spec.pop("model", None):
        own_keys = ("modelFormat", "storageUri")
        container = {key: value for key, value in model.items() if key not in own_keys}
        spec["containers"].append(container | {"name": "model", "image": "model"})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": path.stem}, "spec": spec}


@each_file
def test_each_object_passes_a_strict_dry_run(api, path):
    found = documents(path)
    found.pop("InferenceService", None)  # its definition comes with KServe
    assert {api.try_to_create(document) for document in found.values()} == {""}


@each_file
def test_its_pod_is_allowed_at_the_restricted_level(api, path):
    assert api.try_to_create(pod_of(path)) == ""


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"securityContext": {}}, "violates PodSecurity"), ({"imagge": "x"}, "unknown field")],
)
def test_the_server_would_have_objected(api, change, complaint):
    faulty = pod_of(MANIFESTS[0])
    faulty["spec"]["containers"][-1] |= change
    assert complaint in api.try_to_create(faulty)
