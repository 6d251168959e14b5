"""Runs the pods of Kubernetes manifests as processes, each on a loopback address of its own.

A pod gets its manifest's command line, environment and probes. Mount paths become temporary
folders, 0.0.0.0 becomes the pod's address, and a Service's name that of the pod that it selects.
"""

import contextlib
import http.client
import random
import re
import socket
import ssl
import subprocess

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

import seaweed
from servers import program, wait_until

NAMESPACE = "ml"


def selects(selector, labels):
    return selector.items() <= labels.items()


class Cluster(contextlib.AbstractContextManager):
    def __init__(self, root):
        self.root = root
        self.files = {}  # The keys of each Secret and ConfigMap, by its name.
        self.pods = {}
        self._hosts = {}
        self._addresses = {}
        self._network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"

    def address_of(self, pod):
        return self._addresses.setdefault(pod, f"{self._network}.{len(self._addresses) + 1}")

    def apply(self, manifests):
        """Starts the pods, and returns them without waiting."""
        wanted = {}
        for it in manifests:
            if it["kind"] in ("StatefulSet", "Deployment", "Job"):
                for index in range(it["spec"].get("replicas") or it["spec"]["completions"]):
                    wanted[f"{it['metadata']['name']}-{index}"] = it, index
        for service in (it for it in manifests if it["kind"] == "Service"):
            for name, (workload, _) in wanted.items():
                self._publish(service, name, workload)
        for name, (workload, index) in wanted.items():
            self.pods[name] = Pod(self, name, workload["spec"]["template"]["spec"], index)
        return [self.pods[name] for name in wanted]

    def _publish(self, service, pod, workload):
        name, template = service["metadata"]["name"], workload["spec"]["template"]
        labels = template.get("metadata", {}).get("labels", {})
        if workload["kind"] == "Job":
            labels = labels | {"batch.kubernetes.io/job-name": workload["metadata"]["name"]}
        if not selects(service["spec"]["selector"], labels):
            return
        if service["spec"].get("clusterIP") != "None":
            address = self._hosts.setdefault(f"{name}.{NAMESPACE}.svc", self.address_of(pod))
            assert address == self.address_of(pod), f"{name} selects several pods"
        elif template["spec"].get("subdomain") == name:
            self._hosts[f"{pod}.{name}"] = self.address_of(pod)

    def resolve(self, text):
        for host, address in self._hosts.items():
            text = text.replace(host, address)
        return text

    def __exit__(self, *_):
        for pod in self.pods.values():
            pod.end()


class Pod:
    def __init__(self, cluster, name, spec, index):
        self.ip = cluster.address_of(name)
        self.log = cluster.root / f"{name}.log"
        self._cluster, self._name, self._spec, self._index = cluster, name, spec, index
        (self._container,) = spec["containers"]
        self._starts = 0
        self.start()

    def start(self):
        """As a new pod of the same name: only what is on a claim is still there."""
        self._starts += 1
        volumes = {it["name"]: it for it in self._spec.get("volumes", [])}
        self._folders = {
            it["mountPath"]: self._mount(volumes[it["name"]])
            for it in self._container.get("volumeMounts", [])
        }
        self._variables = {}
        for source in self._container.get("envFrom", []):
            self._variables |= self._cluster.files[source["secretRef"]["name"]]
        for variable in self._container.get("env", []):
            self._variables[variable["name"]] = self._value(variable)
        first, *words = self._container.get("command", ["shardkeep-server"])
        words = map(self._expand, [*words, *self._container.get("args", [])])
        environment = seaweed.environment(self._variables | {"GLOO_SOCKET_IFNAME": "lo"})
        # Pods share no network namespace, so none is on another's host.
        environment["SHARDKEEP_NO_SAME_HOST"] = "true"
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [program(first), *words], env=environment, stdout=log, stderr=log
            )

    def _mount(self, volume):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = self._cluster.root / (claim or f"{self._name}.{self._starts}.{volume['name']}")
        folder.mkdir(exist_ok=True)
        if claim:
            (folder / "lost+found").mkdir(exist_ok=True)
        elif source := volume.get("secret") or volume.get("configMap"):
            keys = self._cluster.files[source.get("secretName") or source["name"]]
            for item in source.get("items") or [{"key": key, "path": key} for key in keys]:
                (folder / item["path"]).write_text(keys[item["key"]])
        return folder

    def _value(self, variable):
        if "value" in variable:
            return self._expand(variable["value"])
        if secret := variable["valueFrom"].get("secretKeyRef"):
            return self._cluster.files[secret["name"]][secret["key"]]
        return {
            "status.podIP": self.ip,
            "metadata.namespace": NAMESPACE,
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(self._index),
        }[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    def _expand(self, text):
        text = re.sub(r"\$\((\w+)\)", lambda found: self._variables[found[1]], text)
        mounted = f"(?:^|(?<==))({'|'.join(self._folders) or '(?!)'})(?=/|$)"
        text = re.sub(mounted, lambda found: str(self._folders[found[1]]), text)
        return self._cluster.resolve(text).replace("=0.0.0.0:", f"={self.ip}:")

    def passes(self, kind):
        probe = self._container[f"{kind}Probe"]
        with contextlib.suppress(OSError, grpc.RpcError):
            if "tcpSocket" in probe:
                socket.create_connection((self.ip, probe["tcpSocket"]["port"]), 30).close()
                return True
            if "grpc" in probe:
                with grpc.insecure_channel(f"{self.ip}:{probe['grpc']['port']}") as channel:
                    check = health_pb2_grpc.HealthStub(channel).Check
                    reply = check(health_pb2.HealthCheckRequest(), timeout=30)
                return reply.status == reply.SERVING
            connection = http.client.HTTPConnection(self.ip, probe["httpGet"]["port"], timeout=30)
            if probe["httpGet"].get("scheme") == "HTTPS":  # The kubelet checks no certificate.
                connection.connect()
                connection.sock = ssl._create_unverified_context().wrap_socket(connection.sock)
            with contextlib.closing(connection):
                connection.request("GET", probe["httpGet"]["path"])
                return connection.getresponse().status == 200
        return False

    def wait_until_ready(self):
        def is_up():
            return self.passes("readiness") and self.passes("liveness")

        wait_until(lambda: self.process.poll() is not None or is_up(), "it starts")
        assert is_up(), self.log.read_text()

    def finish(self, seconds):
        assert self.process.wait(seconds) == 0, self.log.read_text()

    def delete(self):
        self.process.terminate()
        self.finish(self._spec["terminationGracePeriodSeconds"])

    def end(self):
        if "command" in self._container:  # torchrun must have time to end its workers.
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
        self.process.kill()
        self.process.wait()
