"""Finds which files are photos and which are their labels, from their content and from how their names correspond.

`entries` lists the files, `contents` tells photos from masks, `matching` links each mask to its photo by name, and
`readings` decides which of a photo's masks is its label. `rsnet.data.layouts` runs these steps in turn.
"""
