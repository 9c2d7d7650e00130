# v5litepod-8, on 1 host.
tpu:
  tpu_version: v5e
  pod_topology: 2x4
