"""Distances between images, and the sets that attacks search in."""
