# v4-8, on 1 host.
tpu:
  tpu_version: v4
  pod_topology: 2x2x1
