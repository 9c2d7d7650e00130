"""Runs on GKE as a JobSet: a job for each slice, a pod for each host."""

import dataclasses
import logging
import math
from typing import Any

import yaml

from tpuframe.config import yaml_text
from tpuframe.errors import ConfigError, UserError
from tpuframe.launch.local_files import find_local_files
from tpuframe.launch.request import Request
from tpuframe.launch.tools import Tools
from tpuframe.parallel import pod
from tpuframe.parallel.chips import format_topology

logger = logging.getLogger(__name__)

ACCELERATORS = {
    "v3": "tpu-v3-slice",
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "v7x": "tpu7x",
}

# The config travels as an annotation, mounted as a file, since Kubernetes expands `$(NAME)` in
# arguments and environment values.
CONFIG_ANNOTATION = "tpuframe/config"
_CONFIG_FOLDER = "/etc/tpuframe"
_SAVE_SECONDS = 300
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


class GkeRun:
    def __init__(self, request: Request, options: Options, tools: Tools) -> None:
        self._request, self._options, self._tools = request, options, tools
        self._tpu, self._chip, self._shape = request.cloud_slice()
        if self._chip.name not in ACCELERATORS:
            message = f"{self._chip.name} is not offered on GKE; use --on tpu-vm."
            raise ConfigError([("tpu.tpu_version", message)])
        self._name = request.resource_name(options.name)

    def start(self) -> None:
        self._request.require_bucket("a pod's disk does not outlive it")
        if not self._options.image and not self._tools.dry_run:
            raise UserError("--image is required; build and push tpuframe's Dockerfile.")
        if not self._options.image:
            logger.info("IMAGE is a placeholder; give --image")
        self._warn_of_local_needs()
        text = yaml.dump(self._manifest(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        if self._tools.dry_run:
            print(text, end="")
            return
        self._tools.run(self._kubectl("create", "--filename=-"), stdin=text)
        logger.info("started %s; add --status, --logs or --stop to this command", self._name)

    def status(self) -> None:
        self._tools.run(self._kubectl("get", "jobset", self._name), is_result=True)

    def logs(self) -> None:
        pods = f"--selector=jobset.sigs.k8s.io/jobset-name={self._name}"
        self._tools.run(self._kubectl("logs", pods, "--prefix", "--tail=100"), is_result=True)

    def stop(self) -> None:
        """Deleting the JobSet sends each pod SIGTERM, on which the run saves."""
        self._tools.run(self._kubectl("delete", "jobset", self._name, "--cascade=foreground"))

    delete = stop

    def _manifest(self) -> dict[str, Any]:
        options, hosts = self._options, self._tpu.hosts_per_slice
        config = yaml_text.dump(self._request.config.to_mapping())
        bad_input = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}}
        job = {
            "parallelism": hosts,
            "completions": hosts,
            "completionMode": "Indexed",
            "backoffLimit": 0,  # One host cannot restart alone; the JobSet restarts them all.
            "podFailurePolicy": {"rules": [bad_input]},
            "template": {
                "metadata": {"annotations": {CONFIG_ANNOTATION: config}},
                "spec": self._pod(),
            },
        }
        no_restart = {
            "name": "badInput",
            "action": "FailJobSet",
            "onJobFailureReasons": ["PodFailurePolicy"],
        }
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": {
                "name": self._name,
                **({"namespace": options.namespace} if options.namespace else {}),
                "annotations": {
                    "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
                },
            },
            "spec": {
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
        chips = math.prod(self._shape) // self._tpu.hosts_per_slice
        container = {
            "name": "train",
            "image": self._options.image or "IMAGE",
            "command": ["tpuframe", "train", f"{_CONFIG_FOLDER}/config.yaml"],
            "env": [{"name": pod.JOIN_SECONDS, "value": str(_JOIN_SECONDS)}],
            "ports": [{"containerPort": port} for port in _PORTS],
            "resources": {kind: {"google.com/tpu": chips} for kind in ("requests", "limits")},
            "volumeMounts": [{"name": "config", "mountPath": _CONFIG_FOLDER, "readOnly": True}],
        }
        field = {"fieldPath": f"metadata.annotations['{CONFIG_ANNOTATION}']"}
        items = [{"path": "config.yaml", "fieldRef": field}]
        spec: dict[str, Any] = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": _SAVE_SECONDS,
            "nodeSelector": self._node_selector(),
            "containers": [container],
            "volumes": [{"name": "config", "downwardAPI": {"items": items}}],
        }
        if self._options.service_account:
            spec["serviceAccountName"] = self._options.service_account
        if self._tpu.num_slices > 1:
            spec |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
        return spec

    def _node_selector(self) -> dict[str, str]:
        shape, policy = format_topology(self._shape), self._options.placement_policy
        labels = {"gke-tpu-accelerator": ACCELERATORS[self._chip.name], "gke-tpu-topology": shape}
        if policy or (self._chip.name == "v7x" and self._tpu.hosts_per_slice > 1):
            as_xpk_names_it = f"{self._tpu.accelerator_type}-{shape}-placement-policy"
            labels["placement-policy-name"] = policy or as_xpk_names_it
        if self._options.spot:
            labels["gke-spot"] = "true"
        return {f"cloud.google.com/{label}": value for label, value in labels.items()}

    def _warn_of_local_needs(self) -> None:
        if self._tpu.simulate:
            logger.warning("tpu.simulate is set, so the pods will train on their CPUs")
        local = find_local_files(self._request.config)
        if needs := [*map(str, local.files.values()), *local.requirements]:
            logger.warning(
                "pods see only their image and gs://, so the image must hold %s%s",
                ", ".join(needs[:5]),
                " and more" if len(needs) > 5 else "",
            )

    def _kubectl(self, *words: str) -> list[str]:
        namespace = self._options.namespace
        return ["kubectl", *words, *([f"--namespace={namespace}"] if namespace else [])]


class _Dumper(yaml.SafeDumper):
    """Writes the config as a readable block."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)
