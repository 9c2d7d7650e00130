# v3-32, on 4 hosts.
tpu:
  tpu_version: v3
  pod_topology: 4x4
  enable_pod_coordination: true
