"""Paints masks into photos."""
