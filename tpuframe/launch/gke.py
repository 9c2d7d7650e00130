"""Runs on GKE as a JobSet: a job for each slice, a pod for each host."""

import base64
import dataclasses
import json
import logging
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from tpuframe.config import yaml_text
from tpuframe.errors import ConfigError, UserError
from tpuframe.launch import rehearsal
from tpuframe.launch.bundle import config_text
from tpuframe.launch.environment import Environment
from tpuframe.launch.local_files import LocalFiles
from tpuframe.launch.request import Check, Request
from tpuframe.launch.tools import ToolError, Tools
from tpuframe.parallel import pod
from tpuframe.parallel.chips import CHIPS_PER_POD_HOST, format_topology

logger = logging.getLogger(__name__)

ACCELERATORS = {
    "v3": "tpu-v3-slice",
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "v7x": "tpu7x",
}

# The config travels as an annotation, which is mounted as a file.
CONFIG_ANNOTATION = "tpuframe/config"
_CONFIG_FOLDER = "/etc/tpuframe"
_API = "jobset.x-k8s.io/v1alpha2"
_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_WORD}=({_WORD})?", re.ASCII)
_IMAGE = re.compile(r"(?!.*//)\w[\w.:/@-]*", re.ASCII)
_TOPOLOGY = "cloud.google.com/gke-tpu-topology"
_SAVE_SECONDS = 300
_KEEP_SECONDS = 600  # How long the logs of a finished JobSet outlast --delete-when-done.
_JOIN_SECONDS = 900  # Hosts pull the image at different speeds.
_PORTS = (8471, 8080, 8431)  # Between a slice's hosts, between slices, and TPU metrics.


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of `tpuframe launch --on gke`."""

    name: str | None = None
    image: str | None = None
    namespace: str | None = None
    service_account: str | None = None
    placement_policy: str | None = None
    spot: bool = False
    max_restarts: int = 20
    """Pre-emptions count too."""
    chips_per_host: int | None = None
    delete_when_done: bool = False
    label: Mapping[str, str] = dataclasses.field(default_factory=dict)
    node_selector: Mapping[str, str] = dataclasses.field(default_factory=dict)
    env: Environment = dataclasses.field(default_factory=Environment)


class GkeRun:
    def __init__(self, request: Request, options: Options, tools: Tools) -> None:
        self._request, self._options, self._tools = request, options, tools
        self._tpu, self._chip, self._shape = request.cloud_slice()
        if self._chip.name not in ACCELERATORS:
            message = f"{self._chip.name} is not offered on GKE; use --on tpu-vm."
            raise ConfigError([("tpu.tpu_version", message)])
        self._name = request.resource_name(options.name)
        self._secret_name = f"{self._name}-env"
        self._hosts = request.hosts_per_slice(options.chips_per_host)
        self._chips = math.prod(self._shape) // self._hosts
        _check_labels("--label", options.label)
        _check_labels("--node-selector", options.node_selector)
        shape = format_topology(self._shape)
        if (selected := options.node_selector.get(_TOPOLOGY, shape)) != shape:
            raise UserError(
                f"--node-selector: the slice is {shape}, not {selected}; set tpu.pod_topology."
            )
        if options.image and not _IMAGE.fullmatch(options.image):  # Only a pod would refuse it.
            raise UserError(
                f"--image: {options.image!r} is no image's name; give HOST/PATH:TAG, with no "
                "https:// and no spaces."
            )

    def start(self, check: Check) -> None:
        options = self._options
        options.env.require_all()
        self._request.require_bucket("a pod's disk does not outlive it")
        if not options.image and not self._tools.dry_run:
            raise UserError("--image is required; build and push tpuframe's Dockerfile.")
        if not options.image:
            logger.info("IMAGE is a placeholder; give --image")
        text, local = yaml_text.dump(self._manifest()), self._request.local_files()
        words = [self._request.command, *self._request.words]
        orders = rehearsal.Orders(words, "gke", self._tools.dry_run)
        check(local, lambda: rehearsal.rehearse_image(orders, options.env))
        self._advise(local)
        if self._tools.dry_run:
            print(text, end="")
            return
        if options.env.secret:
            # A client-side apply would copy the values into an annotation.
            self._tools.run(self._kubectl("apply", "--server-side", "--filename=-"), self._secret())
        self._tools.run(self._kubectl("create", "--filename=-"), stdin=text)
        logger.info("started %s; add --status, --logs or --stop to this command", self._name)
        if options.env.secret:
            self._give_secret_to_jobset()

    def status(self) -> None:
        self._tools.show(self._kubectl("get", "jobset", self._name), self._options.env.redact)

    def logs(self) -> None:
        pods = f"--selector=jobset.sigs.k8s.io/jobset-name={self._name}"
        command = self._kubectl("logs", pods, "--prefix", "--tail=100")
        self._tools.show(command, self._options.env.redact)

    def stop(self) -> None:
        """Deleting the JobSet sends each pod SIGTERM, on which the run saves."""
        self._tools.run(self._kubectl("delete", "jobset", self._name, "--cascade=foreground"))

    delete = stop

    def _secret(self) -> str:
        values = self._options.env.secret.items()
        data = {name: base64.b64encode(os.fsencode(value)).decode() for name, value in values}
        metadata = {"name": self._secret_name}
        return json.dumps(
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}
        )

    def _give_secret_to_jobset(self) -> None:
        """Kubernetes then deletes the one with the other."""
        owner = {"apiVersion": _API, "kind": "JobSet", "name": self._name}
        try:
            query = self._kubectl("get", "jobset", self._name, "--output=jsonpath={.metadata.uid}")
            owner["uid"] = self._tools.read(query).strip()
            patch = f"--patch={json.dumps({'metadata': {'ownerReferences': [owner]}})}"
            self._tools.run(
                self._kubectl("patch", "secret", self._secret_name, "--type=merge", patch)
            )
        except ToolError as error:
            logger.warning("%s Delete the Secret %s after the run.", error, self._secret_name)

    def _manifest(self) -> dict[str, Any]:
        options, hosts, config = self._options, self._hosts, self._request.config
        # Kueue admits the JobSet as a whole, and must not queue its pods again.
        labels = {k: v for k, v in options.label.items() if not k.startswith("kueue.x-k8s.io/")}
        metadata = {"labels": labels} if labels else {}
        if config is not None:
            metadata["annotations"] = {CONFIG_ANNOTATION: config_text(config)}
        bad_input = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}}
        job = {
            "parallelism": hosts,
            "completions": hosts,
            "completionMode": "Indexed",
            "backoffLimit": 0,  # One host cannot restart alone; the JobSet restarts them all.
            "podFailurePolicy": {"rules": [bad_input]},
            "template": {"metadata": metadata, "spec": self._pod()},
        }
        no_restart = {
            "name": "badInput",
            "action": "FailJobSet",
            "onJobFailureReasons": ["PodFailurePolicy"],
        }
        return {
            "apiVersion": _API,
            "kind": "JobSet",
            "metadata": {
                "name": self._name,
                **({"namespace": options.namespace} if options.namespace else {}),
                **({"labels": dict(options.label)} if options.label else {}),
                "annotations": {
                    "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
                },
            },
            "spec": {
                **({"ttlSecondsAfterFinished": _KEEP_SECONDS} if options.delete_when_done else {}),
                "failurePolicy": {
                    "maxRestarts": options.max_restarts,
                    "restartStrategy": "BlockingRecreate",  # The old pods save first.
                    "rules": [no_restart],
                },
                "replicatedJobs": [
                    {"name": "slice", "replicas": self._tpu.num_slices, "template": {"spec": job}}
                ],
            },
        }

    def _pod(self) -> dict[str, Any]:
        words = self._request.words_in_image(f"{_CONFIG_FOLDER}/config.yaml")
        container: dict[str, Any] = {
            "name": self._request.command,
            "image": self._options.image or "IMAGE",
            "command": ["tpuframe", *map(_literal, words)],
            "env": self._variables(),
            "ports": [{"containerPort": port} for port in _PORTS],
            "resources": {kind: {"google.com/tpu": self._chips} for kind in ("requests", "limits")},
        }
        spec: dict[str, Any] = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": _SAVE_SECONDS,
            "nodeSelector": self._node_selector(),
            "containers": [container],
        }
        if self._request.config is not None:
            field = {"fieldPath": f"metadata.annotations['{CONFIG_ANNOTATION}']"}
            items = [{"path": "config.yaml", "fieldRef": field}]
            spec["volumes"] = [{"name": "config", "downwardAPI": {"items": items}}]
            mount = {"name": "config", "mountPath": _CONFIG_FOLDER, "readOnly": True}
            container["volumeMounts"] = [mount]
        if self._options.service_account:
            spec["serviceAccountName"] = self._options.service_account
        if self._tpu.num_slices > 1:
            spec |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
        return spec

    def _variables(self) -> list[dict[str, Any]]:
        env = self._options.env
        plain = {pod.JOIN_SECONDS: str(_JOIN_SECONDS), **env.plain}
        variables: dict[str, Any] = {name: {"value": _literal(x)} for name, x in plain.items()}
        for name in env.secret:
            variables[name] = {
                "valueFrom": {"secretKeyRef": {"name": self._secret_name, "key": name}}
            }
        return [{"name": name, **source} for name, source in variables.items()]

    def _node_selector(self) -> dict[str, str]:
        shape, policy = format_topology(self._shape), self._options.placement_policy
        labels = {"gke-tpu-accelerator": ACCELERATORS[self._chip.name], "gke-tpu-topology": shape}
        if policy or (self._chip.name == "v7x" and self._hosts > 1):
            as_xpk_names_it = f"{self._tpu.accelerator_type}-{shape}-placement-policy"
            labels["placement-policy-name"] = policy or as_xpk_names_it
        if self._options.spot:
            labels["gke-spot"] = "true"
        selector = {f"cloud.google.com/{label}": value for label, value in labels.items()}
        return selector | dict(self._options.node_selector)

    def _advise(self, local: LocalFiles) -> None:
        tpu, options = self._tpu, self._options
        logger.info(
            "billing: the node pools of %d x %s (%d chips in all%s) are billed while they have "
            "nodes. The run's end frees them, as does --stop added to this command; then resize "
            "or delete a pool that does not autoscale to zero",
            tpu.num_slices,
            tpu.accelerator_type,
            tpu.num_slices * math.prod(self._shape),
            ", spot" if options.spot else "",
        )
        if secrets := options.env.secret:
            logger.info(
                "the secrets (%s) travel in the Secret %s", ", ".join(secrets), self._secret_name
            )
        if self._chips > CHIPS_PER_POD_HOST and not options.chips_per_host:
            logger.info(
                "the pod asks for %d chips; on a pool of 4-chip hosts, as xpk makes, it would "
                "stay Pending without --chips-per-host 4",
                self._chips,
            )
        if tpu.simulate:
            logger.warning("tpu.simulate is set, so the pods will train on their CPUs")
        if needs := [*map(str, local.files.values()), *local.requirements]:
            logger.warning(
                "pods see only their image and gs://, so the image must hold %s%s",
                ", ".join(needs[:5]),
                " and more" if len(needs) > 5 else "",
            )

    def _kubectl(self, *words: str) -> list[str]:
        namespace = self._options.namespace
        return ["kubectl", *words, *([f"--namespace={namespace}"] if namespace else [])]


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in arguments and environment values."""
    return text.replace("$", "$$")


def _check_labels(flag: str, labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        if not _LABEL.fullmatch(f"{key}={value}"):
            raise UserError(
                f"{flag} {key}={value}: after an optional prefix such as example.com/, a key and a "
                "value are each up to 63 letters and digits, with - _ or . only between them."
            )
