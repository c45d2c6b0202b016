"""OpenVINO on the CPU. `backend.py` is written against the public `Backend` class; `precision.py` adds our rewrites."""
