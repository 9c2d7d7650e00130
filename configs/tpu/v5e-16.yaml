# v5litepod-16, on 4 hosts.
tpu:
  tpu_version: v5e
  pod_topology: 4x4
  enable_pod_coordination: true
