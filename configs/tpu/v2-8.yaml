# v2-8, on 1 host.
tpu:
  tpu_version: v2
  pod_topology: 2x2
