"""From a mask to lengths, widths and shapes."""
