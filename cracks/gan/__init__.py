"""The networks that thicken and paint cracks, and their adversarial training."""
