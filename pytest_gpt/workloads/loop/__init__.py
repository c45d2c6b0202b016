"""The workload of a `run=`."""
