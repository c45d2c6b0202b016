"""The process that builds and runs engines, so that a crash or a hang costs one route and not the run."""
