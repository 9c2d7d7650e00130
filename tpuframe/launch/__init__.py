"""Starts a run on a local pod, on TPU VMs or on GKE. Use it through `tpuframe launch`."""
