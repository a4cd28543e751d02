"""Changes a segmenter's training crops on the device."""
