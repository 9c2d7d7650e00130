"""Checks made before a run: `tpuframe doctor` on its machine, and `launch` before it rents one."""
