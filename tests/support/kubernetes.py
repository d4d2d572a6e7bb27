"""A real Kubernetes API server on loopback. It has no nodes, so it runs nothing."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from support.stand_in import need, wait_for
from vllm_images.serving.engines.ports import free_port


class Cluster:
    def __init__(self, top, port):
        self.env = {**os.environ, "KUBECONFIG": str(top / "config"), "HOME": str(top)}
        place = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": place}],
            "users": [{"name": "test", "user": {"token": "tester"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (top / "config").write_text(json.dumps(config))

    def kubectl(self, *argv, text=None):
        options = {"input": text, "env": self.env, "capture_output": True, "text": True}
        return subprocess.run(["kubectl", *argv], **options)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need("etcd", "kube-apiserver", "kubectl", "openssl")
    top, port = tmp_path_factory.mktemp("kubernetes"), free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    subprocess.run(["openssl", "genrsa", "-out", top / "key"], check=True, capture_output=True)
    (top / "tokens").write_text("tester,tester,1,system:masters\n")
    etcd = (
        f"etcd --data-dir=data --listen-client-urls={clients} --advertise-client-urls={clients} "
        f"--listen-peer-urls={peers}"
    )
    server = (
        f"kube-apiserver --etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certificates "
        "--token-auth-file=tokens --service-account-issuer=test --service-account-key-file=key "
        "--service-account-signing-key-file=key --service-cluster-ip-range=10.0.0.0/24 "
        "--disable-admission-plugins=ServiceAccount"  # whose accounts a controller makes
    )
    made = Cluster(top, port)
    with ExitStack() as stack, (top / "log").open("w") as log:
        for command in (etcd, server):
            process = subprocess.Popen(command.split(), cwd=top, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        def ready():
            assert process.poll() is None, (top / "log").read_text()
            return made.kubectl("get", "--raw=/readyz").returncode == 0

        wait_for(ready, 180)
        yield made
