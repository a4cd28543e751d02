"""From files to (photo, label) pairs."""
