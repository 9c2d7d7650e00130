# tpu7x-128, on 16 hosts.
tpu:
  tpu_version: v7x
  pod_topology: 4x4x4
  enable_pod_coordination: true
