# v5p-8, on 1 host.
tpu:
  tpu_version: v5p
  pod_topology: 2x2x1
