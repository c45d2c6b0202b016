"""Strategies that propose routes, the sweep that measures them, and the finals that choose one."""
