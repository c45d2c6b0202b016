"""OpenVINO on the CPU, written against the public `Backend` class alone."""
