# v6e-8, on 1 host.
tpu:
  tpu_version: v6e
  pod_topology: 2x4
