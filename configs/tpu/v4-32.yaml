# v4-32, on 4 hosts.
tpu:
  tpu_version: v4
  pod_topology: 2x2x4
  enable_pod_coordination: true
