# tpu7x-8, on 1 host.
tpu:
  tpu_version: v7x
  pod_topology: 2x2x1
