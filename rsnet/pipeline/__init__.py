"""From (photo, label) pairs to batches on the devices."""
