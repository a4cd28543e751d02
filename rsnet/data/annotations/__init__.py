"""Reads the files of labelling tools, and writes masks back as shapes that those tools open.

Each format has a module. `reading` tells which format a file is in, and `shapes` turns its shapes into pixels.
"""
