"""Sweeps over configs, and their tables and report."""
