"""Seeded generators of loops, and of healthy output that looks like one."""
