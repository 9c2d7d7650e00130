# v3-8, on 1 host.
tpu:
  tpu_version: v3
  pod_topology: 2x2
