"""``evaluate`` and ``minimize``: stream the images, attack, verify and record."""
