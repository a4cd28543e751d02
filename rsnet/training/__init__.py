"""Losses, the training loop and the segmentation task."""
