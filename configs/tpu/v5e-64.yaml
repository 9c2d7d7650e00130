# v5litepod-64, on 16 hosts.
tpu:
  tpu_version: v5e
  pod_topology: 8x8
  enable_pod_coordination: true
