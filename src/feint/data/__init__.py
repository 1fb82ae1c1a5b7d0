"""Every kind of data, behind one interface that reads images on demand."""

from feint.data.images import ImageSet
from feint.data.labels import Labels, resolve_labels
from feint.data.opening import open_data
from feint.data.reading import Reading

__all__ = ["ImageSet", "Labels", "Reading", "open_data", "resolve_labels"]
