# v5litepod-4, on 1 host.
tpu:
  tpu_version: v5e
  pod_topology: 2x2
