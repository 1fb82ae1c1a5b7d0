"""One training loop, and the defences that plug into it."""
