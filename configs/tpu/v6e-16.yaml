# v6e-16, on 4 hosts.
tpu:
  tpu_version: v6e
  pod_topology: 4x4
  enable_pod_coordination: true
