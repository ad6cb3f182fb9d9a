"""The log formats that the planner reads. `registry` says how to add one."""
