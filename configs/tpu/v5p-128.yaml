# v5p-128, on 16 hosts.
tpu:
  tpu_version: v5p
  pod_topology: 4x4x4
  enable_pod_coordination: true
