"""How real the grown cracks are, and whether they help a segmenter."""
