"""Lengthens cracks: their tips, and random walks from them."""
