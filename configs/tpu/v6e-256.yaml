# v6e-256, on 64 hosts.
tpu:
  tpu_version: v6e
  pod_topology: 16x16
  enable_pod_coordination: true
